// The list of agents, children under their parents.
import { Dot, html, number, short, useEffect, useMemo, useRef, useState } from "./ui.js";

const ROWS_SHOWN = 250;
const SIBLINGS_SHOWN = 25;
const IN_TROUBLE = ["blocked", "failed"];
const DEEPEST_INDENT = 5;

// Rows of [agent, depth, whether it is only one more of a crowd of siblings].
function inFamilyOrder(agents) {
  const children = Map.groupBy(agents, (agent) => agent.parent);
  const isPlain = (agent) => !children.has(agent.id) && !IN_TROUBLE.includes(agent.tone);
  const below = (id, depth) =>
    (children.get(id) ?? []).map((a, place) => [a, depth, place >= SIBLINGS_SHOWN && isPlain(a)]).reverse();
  const rows = [];
  const pending = below(null, 0);
  while (pending.length) {
    const row = pending.pop();
    rows.push(row);
    for (const child of below(row[0].id, row[1] + 1)) pending.push(child);
  }
  return rows;
}

export function Roster({ team, selected, select }) {
  const [filter, setFilter] = useState("");
  const list = useRef();
  const family = useMemo(() => inFamilyOrder(team.agents), [team]);
  const words = filter.trim().toLowerCase();
  const found = family.filter(([a]) =>
    `${a.name} ${a.id} ${a.role} ${a.doing}`.toLowerCase().includes(words),
  );
  const thinning = !words && found.length > ROWS_SHOWN;
  const shown = found
    .filter(([agent, , inCrowd]) => !(thinning && inCrowd) || agent === selected)
    .filter(([agent], place) => place < ROWS_SHOWN || agent === selected);
  const reachable = shown.some(([agent]) => agent === selected) ? selected : null;

  useEffect(() => {
    const row = list.current.querySelector("[aria-current=true]");
    const { scrollTop, clientHeight } = list.current;
    if (row.offsetTop < scrollTop || row.offsetTop > scrollTop + clientHeight - row.offsetHeight) {
      list.current.scrollTop = row.offsetTop - clientHeight / 2;
    }
  }, [reachable?.id]);

  function onKeyDown(event) {
    // In an input method, Enter and the arrows choose among its candidates.
    if (event.isComposing) return;
    const rows = [...list.current.querySelectorAll("button")];
    const at = rows.indexOf(event.target);
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 };
    const next = at < 0 ? ["ArrowDown", "Enter"].includes(event.key) && rows[1] : rows[moves[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  }

  const row = (agent, depth, content) => html`
    <button
      key=${agent?.id ?? ""}
      aria-current=${agent === reachable}
      tabindex=${agent === reachable ? 0 : -1}
      style=${{ "--depth": words ? 0 : Math.min(depth, DEEPEST_INDENT) }}
      onClick=${() => select(agent?.id)}
    >
      ${content}
    </button>
  `;
  return html`
    <nav class="panel roster" aria-label="Agents" onKeyDown=${onKeyDown}>
      <div class="bar">
        <input
          id="filter"
          type="search"
          placeholder="Filter agents"
          aria-label="Filter agents"
          value=${filter}
          onInput=${(event) => setFilter(event.target.value)}
        />
      </div>
      <div class="scroll" ref=${list}>
        ${row(null, 0, html`<span class="name">Whole team</span><small>${number(family.length)}</small>`)}
        ${shown.map(([agent, depth]) =>
          row(
            agent,
            depth,
            html`
              <${Dot} tone=${agent.tone} />
              <span class="name" title=${agent.id}>${agent.name}<small>${agent.doing}</small></span>
              ${agent.mail > 0 && html`<span class="badge" title="Waiting mail">${short(agent.mail)}</span>`}
            `,
          ),
        )}
        ${found.length > shown.length &&
        html`<p class="hint">${number(found.length - shown.length)} more. Filter to find them.</p>`}
        ${words && !found.length && html`<p class="hint">No agent fits.</p>`}
      </div>
    </nav>
  `;
}
