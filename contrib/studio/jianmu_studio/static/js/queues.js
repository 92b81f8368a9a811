// What waits for a person: approvals and dead letters.
import { Empty, clock, html, number, useState } from "./ui.js";

// Runs one action of a card at a time. The second click of a double click is dropped, because by
// then the next card may have moved under the pointer.
function useSteering(steer) {
  const [busy, setBusy] = useState(false);
  const handler = (action, done) => async (event) => {
    event.preventDefault();
    if (busy || event.detail > 1) return;
    setBusy(true);
    if (await steer(action, done)) document.querySelector("#side").focus({ preventScroll: true });
    else setBusy(false);
  };
  return [busy, handler];
}

const More = ({ count, command }) =>
  count > 0 && html`<p class="hint">${number(count)} more. <code>${command}</code> lists them all.</p>`;

export function ApprovalCard({ approval, steer }) {
  const { id, name } = approval;
  const [busy, handler] = useSteering(steer);
  const [form, setForm] = useState(null);
  const change = (fields) => setForm({ ...form, ...fields });
  const unknown = approval.reason === "outcome_unknown";
  const opener = (action, label) =>
    html`<button disabled=${busy} aria-expanded=${form?.action === action}
      onClick=${() => setForm(form?.action === action ? null : { action, text: "" })}>${label}</button>`;
  const denying = form?.action === "deny";
  const prompt = denying ? "Reason, for the agent" : "What the call returns";
  return html`
    <article class="card blocked" aria-label="Approval of ${name}">
      <div class="head">
        <span><b>${approval.agent}</b> ${unknown ? "was cut off in" : "asks to call"} <code>${name}</code></span>
        <time>${clock(approval.created_at)}</time>
      </div>
      ${unknown && html`<p>It may have run. If it did, resolve it with its result.</p>`}
      <pre>${approval.arguments}</pre>
      <div class="actions">
        <button class="primary" disabled=${busy} onClick=${handler({ action: "approve", id }, `Approved ${name}.`)}>
          ${unknown ? "Run again" : "Approve"}
        </button>
        ${opener("deny", "Deny…")}${opener("resolve", "Resolve…")}
      </div>
      ${form &&
      html`
        <form class="actions" onSubmit=${handler({ id, ...form }, `${denying ? "Denied" : "Resolved"} ${name}.`)}>
          <input aria-label=${prompt} placeholder=${prompt} value=${form.text}
            onInput=${(event) => change({ text: event.target.value })} />
          ${!denying &&
          html`<label><input type="checkbox" onChange=${(event) => change({ is_json: event.target.checked })} />JSON</label>`}
          <button disabled=${busy}>${denying ? "Deny" : "Resolve"}</button>
        </form>
      `}
    </article>
  `;
}

export function Approvals({ team, steer }) {
  if (!team.approvals.length) {
    return html`<${Empty} title="Nothing to approve">A call that needs your decision waits here.<//>`;
  }
  return html`
    <div class="scroll stack">
      ${team.approvals.map((each) => html`<${ApprovalCard} key=${each.id} approval=${each} steer=${steer} />`)}
      <${More} count=${team.approval_count - team.approvals.length} command="jianmu approvals" />
    </div>
  `;
}

function LetterCard({ letter, selected, steer }) {
  const [busy, handler] = useSteering(steer);
  const redeliver = (to) => handler({ action: "redeliver", id: letter.id, to }, "Redelivered.");
  const other = selected && selected.id !== letter.agent_id;
  return html`
    <article class="card failed" aria-label="Dead letter for ${letter.agent}">
      <div class="head">
        <span><b>${letter.sender}</b> → <b>${letter.agent}</b></span>
        <time>${clock(letter.created_at)}</time>
      </div>
      <pre>${letter.content}</pre>
      <p>Not handled, because ${letter.reason}</p>
      <div class="actions">
        <button class="primary" disabled=${busy} onClick=${redeliver(null)}>Redeliver</button>
        ${other && html`<button disabled=${busy} onClick=${redeliver(selected.id)}>Give to ${selected.name}</button>`}
      </div>
    </article>
  `;
}

export function DeadLetters({ team, selected, steer }) {
  if (!team.letters.length) {
    return html`<${Empty} title="No dead letters">Mail that could not be handled waits here.<//>`;
  }
  return html`
    <div class="scroll stack">
      ${team.letters.map((letter) => html`<${LetterCard} key=${letter.id} ...${{ letter, selected, steer }} />`)}
      <${More} count=${team.letter_count - team.letters.length} command="jianmu dead-letters" />
    </div>
  `;
}
