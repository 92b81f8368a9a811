// The selected agent with its behaviour tree, or else the whole team with its waits.
import { usePolled } from "./api.js";
import { Spend, totalSpend } from "./spend.js";
import { Dot, html, number, useEffect, useRef } from "./ui.js";

const SIGNS = { RUNNING: "●", SUCCESS: "✓", FAILURE: "✕", INVALID: "○" };

export function AgentPanel({ session, selected: agent, steer }) {
  const { data } = usePolled("agent", { session, agent: agent.id }, 500);
  const scroller = useRef();
  const running = data?.waits.map((wait) => wait.node).join();
  useEffect(() => {
    // Only this panel may scroll. scrollIntoView would move a small window's whole page.
    const [panel, node] = [scroller.current, scroller.current.querySelector("li:has(> [aria-current])")];
    const hidden = node ? node.offsetTop + node.offsetHeight - panel.clientHeight : 0;
    if (hidden > panel.scrollTop) panel.scrollTop = hidden + 12;
  }, [running]);
  const button = (label, action, done, question) => {
    const onClick = () =>
      (!question || confirm(question)) && steer({ action, id: agent.id }, `${done} ${agent.name}.`);
    return html`<button class="small" onClick=${onClick}>${label}</button>`;
  };
  const again = `Start the run of ${agent.name} again? Calls that it had made are made again.`;
  const actions = {
    paused: button("Unpause", "resume", "Unpaused"),
    held: button("Try again", "resume", "Released"),
    failed: button("Restart", "preempt", "Restarted", again),
    finished: null,
  };
  return html`
    <section class="panel detail" aria-label="Selected agent">
      <div class="bar">
        <h2 title=${agent.id}><${Dot} tone=${agent.tone} /><span>${agent.name}</span></h2>
        ${agent.status in actions ? actions[agent.status] : button("Pause", "pause", "Paused")}
        ${button("Kill", "kill", "Killed", `Kill ${agent.name} and its attached descendants?`)}
      </div>
      <div class="scroll padded" tabindex="0" ref=${scroller}>
        <${Spend} ...${agent} />
        ${data &&
        html`
          ${data.waits.map((wait) => !isAtLeaf(wait, data.tree) && html`<p class="why ${wait.tone}">${agent.name} ${wait.text}</p>`)}
          <ul class="tree" aria-label="Behaviour tree"><${TreeNode} node=${data.tree} waits=${data.waits} /></ul>
          ${data.task != null && html`<h3>Task</h3><p class="text">${data.task}</p>`}
        `}
      </div>
    </section>
  `;
}

const isAtLeaf = (wait, node) =>
  node.status === "RUNNING" &&
  (node.children.length ? node.children.some((child) => isAtLeaf(wait, child)) : node.name === wait.node);

function TreeNode({ node, waits }) {
  const own = node.children.length ? [] : waits.filter((wait) => isAtLeaf(wait, node));
  const current = node.status === "RUNNING" && !node.children.some((c) => c.status === "RUNNING");
  const status = node.status === "INVALID" ? "not reached" : node.status.toLowerCase();
  return html`
    <li>
      <div class="node ${node.status} ${own[0]?.tone === "blocked" ? "blocked" : ""}" aria-current=${current ? "step" : null} title=${status}>
        <i role="img" aria-label=${status}>${SIGNS[node.status]}</i>
        <span>${node.name}${own.map((wait) => html`<small>${wait.text}</small>`)}</span>
        <small>${node.kind}</small>
      </div>
      ${node.children.length > 0 &&
      html`<ul>${node.children.map((child) => html`<${TreeNode} node=${child} waits=${waits} />`)}</ul>`}
    </li>
  `;
}

export function TeamPanel({ team, select }) {
  const roots = team.agents.filter((agent) => agent.parent == null);
  // Several roots share no budget.
  const limits = roots.length === 1 ? roots[0].limits : null;
  const more = team.wait_count - team.waits.length;
  return html`
    <section class="panel detail" aria-label="Whole team">
      <div class="bar"><h2>Whole team</h2></div>
      <div class="scroll padded" tabindex="0">
        <${Spend} used=${totalSpend(team.agents)} limits=${limits} />
        <h3>Who waits for what</h3>
        ${team.waits.map(
          (wait) => html`
            <button class="wait" onClick=${() => select(wait.agent_id)}>
              <${Dot} tone=${wait.tone} />
              <span><b>${wait.agent}</b> ${wait.text}</span>
            </button>
          `,
        )}
        ${!team.waits.length && html`<p class="hint">No agent is waiting for anything.</p>`}
        ${more > 0 && html`<p class="hint">${number(more)} more. <code>jianmu why --all</code> lists them.</p>`}
      </div>
    </section>
  `;
}
