// The agents and the mail between them, on a canvas that pans and zooms.
import { CELLS_SHOWN, arrange, gridOf, keyOf, sizeOf } from "./layout.js";
import { fullestShare } from "./spend.js";
import { Dot, Empty, counted, html, number, short } from "./ui.js";
import { useLayoutEffect, useMemo, useRef, useState } from "./ui.js";

const TONES = ["blocked", "failed", "paused", "working", "waiting", "idle", "finished"];
const PAN_KEYS = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] };
const LARGEST_FIT = 1.1;
const BOTTOM_STRIP = 28;

function useSize(element) {
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setSize(entry.contentRect));
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return size;
}

export function Graph({ team, agents, selected, select }) {
  const canvas = useRef();
  const size = useSize(canvas);
  const [moved, setMoved] = useState(null);
  const direction = size.width < 460 ? "TB" : "LR";
  const outline = JSON.stringify([team.boxes.map((b) => [b.id, sizeOf(b, direction)]), team.links.map(keyOf)]);
  const drawing = useMemo(
    () => (team.boxes.length && size.width ? arrange(team.boxes, team.links, direction) : null),
    [outline, direction, size.width > 0],
  );
  const view = moved ?? fitted(drawing, size);

  function zoom(factor, x = size.width / 2, y = size.height / 2) {
    const scale = Math.min(Math.max(view.scale * factor, 0.05), 4);
    const change = scale / view.scale;
    setMoved({ scale, x: x - (x - view.x) * change, y: y - (y - view.y) * change });
  }
  const pan = (x, y) =>
    setMoved((now) => ({ ...view, x: (now ?? view).x + x, y: (now ?? view).y + y }));

  function onWheel(event) {
    // Where the page itself scrolls, the wheel must keep doing that.
    if (!event.ctrlKey && document.documentElement.scrollHeight > innerHeight) return;
    event.preventDefault();
    const { left, top } = canvas.current.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / 500), event.clientX - left, event.clientY - top);
  }
  function onKeyDown(event) {
    if (event.ctrlKey || event.metaKey) return;
    if (Object.hasOwn(PAN_KEYS, event.key)) pan(...PAN_KEYS[event.key]);
    else if ("+=-".includes(event.key)) zoom(event.key === "-" ? 0.8 : 1.25);
    else if (event.key === "0") setMoved(null);
    else return;
    event.preventDefault();
  }
  function onPointerDown(event) {
    if (!event.target.closest("button, .cells")) canvas.current.setPointerCapture(event.pointerId);
  }
  function onPointerMove(event) {
    if (canvas.current.hasPointerCapture(event.pointerId)) pan(event.movementX, event.movementY);
  }

  const content = useMemo(
    () => drawing && html`<${Drawing} ...${{ drawing, direction, team, agents, selected, select }} />`,
    [drawing, team, selected],
  );
  const tally = Map.groupBy(team.agents, (agent) => agent.tone);
  return html`
    <section class="panel graph" aria-label="Graph of agents and mail">
      <div class="canvas" ref=${canvas} tabindex="0" ...${{ onWheel, onKeyDown, onPointerDown, onPointerMove }}>
        <div class="world ${direction}" style=${{ transform: `translate(${view.x}px, ${view.y}px) scale(${view.scale})` }}>
          ${content}
        </div>
        ${!team.boxes.length && html`<${Empty} title="No agents">This session has none at present.<//>`}
      </div>
      <div class="legend">
        ${TONES.filter((tone) => tally.has(tone)).map(
          (tone) => html`<span key=${tone}><${Dot} tone=${tone} />${number(tally.get(tone).length)} ${tone}</span>`,
        )}
      </div>
      <div class="choice zoom">
        <button aria-label="Zoom out" onClick=${() => zoom(0.8)}>−</button>
        <button aria-pressed=${!moved} onClick=${() => setMoved(null)}>Fit</button>
        <button aria-label="Zoom in" onClick=${() => zoom(1.25)}>+</button>
      </div>
    </section>
  `;
}

function fitted(drawing, size) {
  if (!drawing) return { x: 0, y: 0, scale: 1 };
  const height = size.height - BOTTOM_STRIP;
  const scale = Math.min(size.width / drawing.width, height / drawing.height, LARGEST_FIT);
  return { scale, x: (size.width - drawing.width * scale) / 2, y: (height - drawing.height * scale) / 2 };
}

function Drawing({ drawing, direction, team, agents, selected, select }) {
  const chosen = team.boxes.find((box) => box.members.includes(selected?.id))?.id;
  const links = team.links.map((link) => ({
    link,
    key: keyOf(link),
    route: drawing.routes.get(keyOf(link)),
    near: [link.source, link.target].includes(chosen),
  }));
  return html`
    <svg width=${drawing.width} height=${drawing.height} aria-hidden="true">
      <marker id="arrow" markerUnits="userSpaceOnUse" markerWidth="7" markerHeight="8" refX="6.5" refY="4"
        orient="auto-start-reverse"><path d="M0 0L7 4L0 8z" /></marker>
      ${links.map((each) => html`<${Link} ...${each} />`)}
    </svg>
    ${links.map(({ link, key, route, near }) => {
      const total = link.sent + link.returned;
      const title = `${counted(link.sent, "message")} out, ${number(link.returned)} back`;
      const style = { left: `${route.x}px`, top: `${route.y}px` };
      const kind = near ? "count near" : "count";
      return total > 0 && html`<span key=${key} class=${kind} title=${title} style=${style}>${short(total)}</span>`;
    })}
    ${team.boxes.map((box) => {
      const { x, y, width, height } = drawing.places.get(box.id);
      const pixels = { left: x - width / 2, top: y - height / 2, width, height };
      const style = Object.fromEntries(Object.entries(pixels).map(([name, n]) => [name, `${n}px`]));
      const Shape = { agent: Agent, pool: Pool }[box.kind] ?? Endpoint;
      return html`<${Shape} key=${box.id} ...${{ box, style, direction, agents, selected, select }} />`;
    })}
  `;
}

// Each time that a count rises, a new pulse runs along the link, the way that the mail went.
function Link({ link, route, near }) {
  const first = useRef(link).current;
  const total = link.sent + link.returned;
  const pulse = (way) =>
    link[way] > first[way] &&
    html`<path key=${way + link[way]} class="pulse ${way}" d=${route.path} pathLength="100" />`;
  return html`
    <g class="link ${near ? "near" : ""} ${total || !link.family ? "" : "silent"}">
      <path d=${route.path} stroke-width=${1.25 + Math.min(Math.log10(total + 1) / 2, 2)}
        marker-end=${link.sent || !link.family ? "url(#arrow)" : null}
        marker-start=${link.returned ? "url(#arrow)" : null} />
      ${pulse("sent")}${pulse("returned")}
    </g>
  `;
}

function Agent({ box, style, agents, selected, select }) {
  const agent = agents.get(box.members[0]);
  const share = fullestShare(agent);
  return html`
    <button class="box agent ${agent.tone}" style=${style} aria-pressed=${agent === selected}
      title=${agent.id} onClick=${() => select(agent === selected ? null : agent.id)}>
      <span class="line">
        <${Dot} tone=${agent.tone} /><b>${agent.name}</b>
        ${agent.mail > 0 && html`<span class="badge" title="Waiting mail">${short(agent.mail)}</span>`}
      </span>
      <small class="line">
        <span class="doing">${agent.name.includes(agent.role) ? "" : `${agent.role} · `}${agent.doing}</span>
        ${agent.used[0] > 0 && html`<span title="Tokens">${short(agent.used[0])}</span>`}
      </small>
      ${share != null && html`<span class="share" style=${{ "--share": share }} />`}
    </button>
  `;
}

function Pool({ box, style, direction, agents, selected, select }) {
  const { cell, columns } = gridOf(box, direction);
  const members = box.members.slice(0, CELLS_SHOWN).map((id) => agents.get(id));
  const mail = box.members.reduce((sum, id) => sum + agents.get(id).mail, 0);
  const facts = [
    members.length < box.members.length && `the first ${number(members.length)}`,
    mail > 0 && `${short(mail)} waiting`,
    box.inner_mail > 0 && `${short(box.inner_mail)} sent within`,
  ];
  const onClick = (event) => {
    const member = members[[...event.currentTarget.children].indexOf(event.target)];
    if (member) select(member.id);
  };
  return html`
    <div class="box pool" style=${style}>
      <span class="line"><b>${box.label}</b><span class="badge">× ${number(box.members.length)}</span></span>
      <small>${facts.filter(Boolean).join(" · ") || "no mail waiting"}</small>
      <div class="cells" style=${{ "--cell": `${cell}px`, "--columns": columns }} onClick=${onClick}>
        ${members.map(
          (each) => html`<i class=${each === selected ? `${each.tone} chosen` : each.tone} title="${each.name}: ${each.doing}" />`,
        )}
      </div>
    </div>
  `;
}

function Endpoint({ box, style }) {
  const sign = { group: "@ ", topic: "# " }[box.kind] ?? "";
  return html`<div class="box endpoint ${box.kind}" style=${style} title=${box.kind}>${sign}${box.label}</div>`;
}
