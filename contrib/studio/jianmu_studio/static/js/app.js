// The page: choosing a session and an agent, and laying out the panels.
import { render } from "preact";
import { AgentPanel, TeamPanel } from "./agent.js";
import { act, usePolled } from "./api.js";
import { Conversation } from "./conversation.js";
import { Graph } from "./graph.js";
import { Approvals, DeadLetters } from "./queues.js";
import { Roster } from "./roster.js";
import { totalSpend } from "./spend.js";
import { Timeline } from "./timeline.js";
import { Choice, Dot, Empty, cost, counted, html, number, useEffect, useMemo, useState } from "./ui.js";

// For each key: what takes the focus, and the tab that it opens.
const SHORTCUTS = {
  "/": ["#filter"],
  g: [".canvas"],
  m: ["#composer", "conversation"],
  c: [".feed", "conversation"],
  a: ["#side", "approvals"],
  d: ["#side", "letters"],
};

// The choice of session and agent lives in the address, so that a reload or Back keeps it.
function usePlace() {
  const read = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const [place, setPlace] = useState(read);
  useEffect(() => addEventListener("hashchange", () => setPlace(read())), []);
  const go = (next, how = "assign") => {
    const given = Object.entries(next).filter(([, value]) => value != null);
    location[how](`#${new URLSearchParams(given)}`);
  };
  return [place, go];
}

function App() {
  const [{ session, agent }, go] = usePlace();
  const { data, error } = usePolled("sessions", {}, 2000);
  const first = data && (data.first ?? data.sessions[0]?.id);
  useEffect(() => {
    if (session == null && first != null) go({ session: first }, "replace");
  }, [session, first]);
  if (session == null) {
    const title = error ?? (data && first == null ? "No sessions yet" : "");
    return html`<${Header} />
      <main class="alone">
        ${title && html`<${Empty} title=${title}>One appears here when <code>jianmu run</code> starts it.<//>`}
      </main>`;
  }
  const others = (data?.sessions ?? []).map((each) => each.id);
  const picker = html`
    <select aria-label="Session" value=${session} onChange=${(e) => go({ session: e.target.value })}>
      ${[...new Set([session, ...others])].map((id) => html`<option key=${id} value=${id}>${id}</option>`)}
    </select>
  `;
  const select = (id) => go({ session, agent: id });
  return html`<${Session} key=${session} ...${{ session, picker, select }} wanted=${agent} />`;
}

function Header({ team, children }) {
  const [tokens, , spent] = team ? totalSpend(team.agents) : [];
  const figure = (value, label) => html`<span><b>${value}</b> ${label}</span>`;
  return html`
    <header>
      <h1><img src="icon.svg" alt="" />Jianmu <span>Studio</span></h1>
      ${children}
      ${team &&
      html`
        <span class="pill" id="liveness">
          <${Dot} tone=${team.live ? "finished" : "idle"} />${team.live ? "Live" : "Stopped"}
        </span>
        ${!team.live &&
        html`<span class="hint">
          <code>jianmu resume</code> continues it${team.queued > 0 && `, with ${counted(team.queued, "queued command")}`}
        </span>`}
        <div class="figures">
          ${figure(number(team.agents.length), team.agents.length === 1 ? "agent" : "agents")}
          ${figure(number(team.messages), team.messages === 1 ? "message" : "messages")}
          ${tokens > 0 && figure(number(tokens), "tokens")}
          ${spent != null && figure(cost(spent), "cost")}
        </div>
      `}
    </header>
  `;
}

function Session({ session, picker, select, wanted }) {
  const [span, setSpan] = useState(null);
  const [tab, setTab] = useState("conversation");
  const [notice, setNotice] = useState(null);
  const { data: team, error } = usePolled("team", { session, window: span }, 500);
  const agents = useMemo(() => new Map(team?.agents.map((each) => [each.id, each])), [team]);
  const selected = agents.get(wanted);

  useEffect(() => {
    const timer = setTimeout(() => setNotice(null), notice?.failed ? 10000 : 4000);
    return () => clearTimeout(timer);
  }, [notice]);
  useEffect(() => {
    const waiting = team?.approval_count ? `(${team.approval_count}) ` : "";
    document.title = `${waiting}${session} · Jianmu Studio`;
  }, [team?.approval_count]);
  useEffect(() => {
    const onKey = (event) => {
      const typing = event.target.matches("input, textarea, select");
      if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
      if (event.key === "Escape") return typing ? event.target.blur() : select(null);
      if (typing || !Object.hasOwn(SHORTCUTS, event.key)) return;
      event.preventDefault();
      const [target, itsTab] = SHORTCUTS[event.key];
      if (itsTab) setTab(itsTab);
      // After Preact has drawn the tab, since what is hidden cannot take the focus.
      queueMicrotask(() => document.querySelector(target)?.focus());
    };
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);

  async function steer(action, done) {
    try {
      const { applied } = await act({ session, ...action });
      setNotice({ text: applied ? done : `${done} It takes effect when the session continues.` });
      return true;
    } catch (failure) {
      setNotice({ text: failure.message, failed: true });
      return false;
    }
  }

  const top = html`
    <${Header} team=${error ? null : team}>${picker}<//>
    ${error && html`<p class="banner failed" role="alert">${error}</p>`}
  `;
  if (!team) return top;
  const shared = { session, team, agents, selected, select, steer };
  const badge = (count, tone) => count > 0 && html`<span class="badge ${tone}">${number(count)}</span>`;
  const tabs = [
    ["conversation", "Conversation"],
    ["approvals", html`Approvals${badge(team.approval_count, "blocked")}`],
    ["letters", html`Dead letters${badge(team.letter_count, "failed")}`],
  ];
  return html`
    ${top}
    <main>
      <${Roster} ...${shared} />
      <${Graph} ...${shared} />
      ${selected
        ? html`<${AgentPanel} key=${selected.id} ...${shared} />`
        : html`<${TeamPanel} ...${shared} />`}
      <${Timeline} timeline=${team.timeline} span=${span} setSpan=${setSpan} selected=${selected} />
      <section class="panel side" aria-label="Conversation and queues">
        <div class="bar"><${Choice} label="View" options=${tabs} value=${tab} onChange=${setTab} /></div>
        <div id="side" tabindex="-1">
          <${Conversation} hidden=${tab !== "conversation"} ...${shared} />
          ${tab === "approvals" && html`<${Approvals} ...${shared} />`}
          ${tab === "letters" && html`<${DeadLetters} ...${shared} />`}
        </div>
      </section>
    </main>
    <div class="notices" role="status">
      ${notice && html`<p class=${notice.failed ? "failed" : ""}>${notice.text}</p>`}
    </div>
  `;
}

render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
