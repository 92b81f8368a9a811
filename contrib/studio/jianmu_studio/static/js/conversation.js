// Messages, model turns and tool calls as they happen, and a box to message an agent.
import { repeat, request } from "./api.js";
import { ApprovalCard } from "./queues.js";
import { Empty, clock, counted, duration, html } from "./ui.js";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "./ui.js";

const ENTRIES_KEPT = 400;
const NOTES = {
  agent_created: (e) => `was created${e.task ? `: ${e.task}` : ""}`,
  agent_error: (e) => `raised at ${e.node}${e.times ? `, ${e.times} times` : ""}: ${e.error}`,
  agent_failed: (e) => `failed: ${e.error}`,
  agent_paused: () => "was paused",
  agent_resumed: () => "was unpaused",
  agent_preempted: () => "was preempted",
  agent_killed: () => "was killed",
  approval_requested: (e) => `asked for a decision on ${e.name}`,
  message_dead_letter: (e) => `did not handle a message, because ${e.reason}`,
};
const TROUBLE = new Set(["agent_error", "agent_failed", "message_dead_letter"]);

// Follows the end of the conversation. While the reader is further up, nothing shown is dropped.
function useFeed(query, following) {
  const [feed, setFeed] = useState({ entries: [], streaming: [], progress: null });
  const latest = useRef(feed);
  const update = (fields) => setFeed((latest.current = { ...latest.current, ...fields }));

  async function poll(signal) {
    const after = latest.current.entries.at(-1)?.number ?? 0;
    // The team's own request reports an outage, and this one is simply made again.
    const answer = await request("conversation", { ...query, after }, { signal }).catch(() => null);
    if (!answer) return;
    const { epoch, entries, skipped, streaming, progress } = answer.data;
    const old = latest.current;
    if (after && epoch !== old.epoch) return update({ entries: [] });
    const joined = skipped ? entries : [...old.entries, ...entries];
    const kept = joined.slice(-ENTRIES_KEPT);
    const loses = kept.length < old.entries.length + entries.length;
    if (entries.length && (following.current || !loses)) {
      const earlier = skipped || old.earlier || loses;
      update({ epoch, streaming, progress, entries: kept, earlier });
    } else if (progress !== old.progress || streaming.length || old.streaming.length) {
      update({ streaming, progress });
    }
  }
  async function loadEarlier() {
    const before = latest.current.entries[0].number;
    const { data } = await request("conversation", { ...query, before });
    if (latest.current.entries[0]?.number !== before) return;
    update({ entries: [...data.entries, ...latest.current.entries], earlier: data.skipped });
  }
  useEffect(() => repeat(poll, 200), []);
  return [feed, loadEarlier];
}

// Joins each tool call with its result, counts a repeated error,
// and shows a model's answer once if it was also sent.
function merged(entries) {
  const rows = [];
  const openCalls = new Map();
  const lastTurn = new Map();
  for (const entry of entries) {
    const row = { ...entry };
    const call = `${entry.agent_id} ${entry.call_id}`;
    if (entry.type === "tool_finished" && openCalls.has(call)) {
      const started = openCalls.get(call);
      const truncated = started.truncated || entry.truncated;
      Object.assign(started, entry, { number: started.number, truncated });
      openCalls.delete(call);
      continue;
    }
    const last = rows.at(-1);
    const again = ["type", "agent_id", "error"].every((field) => last?.[field] === entry[field]);
    if (entry.type === "agent_error" && again) {
      last.times = (last.times ?? 1) + 1;
      continue;
    }
    if (entry.type === "tool_started") openCalls.set(call, row);
    if (entry.type === "model_completed") lastTurn.set(entry.agent_id, row);
    const turn = entry.type === "message_sent" && lastTurn.get(entry.agent_id);
    if (turn && turn.content === entry.content) turn.repeated = true;
    rows.push(row);
  }
  return rows.filter((row) => !row.repeated);
}

const Cut = ({ entry }) => entry.truncated && html`<small>The log keeps only the start of this.</small>`;

function Speech({ entry, streaming }) {
  const tokens = entry.input_tokens + entry.output_tokens;
  const kind = entry.agent_id === "user" ? "mine" : entry.to ? "mail" : "turn";
  return html`
    <article class="speech ${kind} ${streaming ? "streaming" : ""}">
      <div class="head">
        <span>
          <b>${entry.agent}</b>${entry.to && html` → <b>${entry.to}</b>`}
          ${entry.model && html`<small title=${entry.model}> ${counted(tokens, "token")} · ${duration(entry.duration)}</small>`}
        </span>
        <time>${streaming ? "writing" : clock(entry.at)}</time>
      </div>
      <p class="text">${entry.content}</p>
      <${Cut} entry=${entry} />
    </article>
  `;
}

function ToolCall({ entry }) {
  const done = entry.type === "tool_finished";
  const failed = entry.error != null;
  return html`
    <details class="call ${failed ? "failed" : ""}">
      <summary>
        <b>${entry.agent}</b><code>${entry.name}</code><span>${entry.arguments?.slice(0, 200)}</span>
        <time>${failed ? "failed" : done ? duration(entry.duration) : "no result yet"}</time>
      </summary>
      ${entry.arguments != null && html`<h3>Arguments</h3><pre>${entry.arguments}</pre>`}
      ${done && html`<h3>${failed ? "Error" : "Result"}</h3><pre>${entry.error ?? entry.result ?? "null"}</pre>`}
      <${Cut} entry=${entry} />
    </details>
  `;
}

function Entry({ entry }) {
  if (entry.type.startsWith("tool_")) return html`<${ToolCall} entry=${entry} />`;
  if (!(entry.type in NOTES)) return html`<${Speech} entry=${entry} />`;
  const text = NOTES[entry.type](entry);
  return html`<p class="note ${TROUBLE.has(entry.type) ? "failed" : ""}" title=${text}><b>${entry.agent}</b> ${text}</p>`;
}

function Feed({ session, team, selected, steer, hidden }) {
  const scroller = useRef();
  const following = useRef(true);
  const [feed, loadEarlier] = useFeed({ session, agent: selected?.id }, following);
  const rows = useMemo(
    () => merged(feed.entries).map((entry) => html`<${Entry} key=${entry.number} entry=${entry} />`),
    [feed.entries],
  );
  // Only the oldest, so that a new one never slides under a pointer that is about to click.
  const waiting = team.approvals.find((each) => !selected || each.agent_id === selected.id);
  const pinnedAt = useRef(0);
  const pin = () => {
    if (!following.current || !scroller.current) return;
    scroller.current.scrollTop = scroller.current.scrollHeight;
    pinnedAt.current = scroller.current.scrollTop;
  };
  useLayoutEffect(pin);
  useEffect(() => {
    const observer = new ResizeObserver(pin);
    observer.observe(scroller.current);
    return () => observer.disconnect();
  }, []);
  // Only scrolling up stops the following. Content that grows or a window that shrinks does not.
  const onScroll = ({ target: { scrollHeight, scrollTop, clientHeight } }) => {
    if (scrollHeight - scrollTop - clientHeight < 8) following.current = true;
    else if (scrollTop < pinnedAt.current) following.current = false;
  };
  const reading = feed.progress != null && feed.progress < 1;
  const silent = feed.progress === 1 && !rows.length && !feed.streaming.length;
  return html`
    <div class="scroll stack feed" ref=${scroller} tabindex="0" aria-label="Conversation" onScroll=${onScroll}>
      ${reading && html`<${Empty} title="Reading the log"><progress value=${feed.progress} /><//>`}
      ${silent && html`<${Empty} title="Nothing said yet">Messages and tool calls appear here.<//>`}
      ${feed.earlier && html`<button class="small earlier" onClick=${loadEarlier}>Show earlier</button>`}
      ${rows}
      ${feed.streaming.map((entry) => html`<${Speech} key=${entry.agent_id} entry=${entry} streaming />`)}
      ${!hidden && waiting && html`<${ApprovalCard} key=${waiting.id} approval=${waiting} steer=${steer} />`}
    </div>
  `;
}

function Composer({ to, steer }) {
  const [text, setText] = useState("");
  const [isJson, setIsJson] = useState(false);
  const [busy, setBusy] = useState(false);
  async function onSubmit(event) {
    event.preventDefault();
    if (busy || !text.trim()) return;
    setBusy(true);
    const sent = await steer({ action: "send", id: to.id, text, is_json: isJson }, `Sent to ${to.name}.`);
    if (sent) setText((now) => (now === text ? "" : now));
    setBusy(false);
  }
  // Enter also confirms a choice in an input method, which must not send.
  const onKeyDown = (e) => e.key === "Enter" && !e.shiftKey && !e.isComposing && onSubmit(e);
  return html`
    <form class="composer" onSubmit=${onSubmit}>
      <textarea id="composer" rows="1" aria-label="Message ${to.name}" placeholder="Message ${to.name}"
        value=${text} onInput=${(event) => setText(event.target.value)} onKeyDown=${onKeyDown} />
      <label><input type="checkbox" checked=${isJson} onChange=${(e) => setIsJson(e.target.checked)} />JSON</label>
      <button class="primary" disabled=${busy || !text.trim()}>Send</button>
    </form>
  `;
}

export function Conversation(props) {
  const to = props.selected ?? props.team.agents[0];
  return html`
    <div class="conversation" hidden=${props.hidden}>
      <${Feed} key=${props.selected?.id ?? ""} ...${props} />
      ${to && html`<${Composer} to=${to} steer=${props.steer} />`}
    </div>
  `;
}
