#pragma once

namespace shardcheck::html {

inline constexpr const char* style_sheet = R"(
:root {
  color-scheme: light dark;
  --background: #f5f6f8; --card: #fff; --text: #1c2330; --muted: #5d6878; --line: #dde1e7;
  --blank: #eceef2; --pass: #17794a; --pass-soft: #d5efe0; --fail: #cf2e3b; --blue: #3b6fc4;
  --blue-soft: #e1eafa; --amber: #efa531; --purple: #7b3fb8;
}
@media (prefers-color-scheme: dark) {
  :root {
    --background: #12151b; --card: #1b2029; --text: #e4e8ef; --muted: #99a4b5; --line: #303846;
    --blank: #272e3a; --pass: #52c58b; --pass-soft: #1d3b2d; --fail: #f0616d; --blue: #6498ee;
    --blue-soft: #22324f; --purple: #b583ea;
  }
}
body { margin: 0; background: var(--background); color: var(--text); font: 15px/1.5 system-ui, sans-serif }
main { max-width: 960px; margin: 0 auto; padding: 24px 16px; overflow-wrap: anywhere }
header { display: flex; flex-wrap: wrap; gap: 8px 32px; align-items: center;
         justify-content: space-between; margin: 0 4px 16px }
section { background: var(--card); border: 1px solid var(--line); border-radius: 10px;
          padding: 18px 22px; margin-bottom: 16px }
h1 { font-size: 24px; margin: 0 }
h2 { font-size: 16px; margin: 0 0 10px }
h3 { font-size: 15px; margin: 0 0 8px }
h4 { font-size: 13px; margin: 0; color: var(--muted) }
p { margin: 4px 0 }
code, pre { font: 13px/1.5 ui-monospace, monospace }
pre, dd code { background: var(--background); border-radius: 5px }
pre { padding: 10px 12px; white-space: pre-wrap }
dd code { padding: 3px 6px; user-select: all }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 6px 18px; margin: 12px 0 0 }
section > dl:first-child { margin: 0 }
dd { margin: 0 }
dt, th, figcaption, .caption, .counts { color: var(--muted); font-weight: normal }
figure { margin: 18px 0 0; padding-top: 14px; border-top: 1px solid var(--line) }
figcaption, .caption { font-size: 13px; margin-top: 6px }
table { overflow-wrap: normal }
.cause { font-size: 17px; font-weight: 600 }
.badge { border-radius: 6px; padding: 2px 10px; margin-right: 10px; color: var(--card);
         background: var(--muted); font-size: .8em; text-transform: uppercase }
.badge.pass { background: var(--pass) }
.badge.fail { background: var(--fail) }
.counts { display: flex; gap: 22px; font-size: 13px; text-align: center }
.counts b { display: block; font-size: 20px; line-height: 1.2; color: var(--text) }
.scroll { overflow-x: auto }
.grid { border-spacing: 2px; font-size: 11px; text-align: center }
.grid th:first-child { text-align: right; padding-right: 6px; white-space: nowrap; font-size: 13px }
.grid td { min-width: 17px; height: 20px; border-radius: 3px }
.grid .pass { background: var(--pass-soft); color: var(--pass) }
.grid .fail { background: var(--fail); color: var(--card) }
.grid .none { background: var(--blank) }
.shards th { padding-right: 12px; white-space: nowrap; text-align: left }
.box { display: inline-block; min-width: 18px; padding: 2px 5px; margin: 1px 3px 1px 0;
       border: 1px solid transparent; border-radius: 4px; background: var(--blue-soft);
       font-size: 13px; text-align: center }
.box.padding { background: none; border: 1px dashed var(--muted) }
.panels { display: flex; flex-wrap: wrap; gap: 8px 36px; align-items: center }
.waits { border-collapse: collapse; flex: 1 1 380px; text-align: left }
.waits td, .waits th { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--line) }
.legend { margin-right: 16px; white-space: nowrap }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 5px; border-radius: 2px;
         background: var(--fill) }
.within { --fill: var(--pass-soft) }
.masked { --fill: var(--blank) }
.attended { --fill: var(--blue) }
.extra { --fill: var(--fail) }
.wrong-weight { --fill: var(--amber) }
.missing, .infinite { --fill: var(--purple) }
svg { display: block; max-width: 100% }
svg text { fill: var(--muted); font-size: 11px; text-anchor: middle; dominant-baseline: central }
svg .end { text-anchor: end }
svg .rank { fill: var(--text); font-size: 12px }
.cell { fill: var(--fill); stroke: var(--card); stroke-width: .8 }
.edge { stroke: var(--text); stroke-width: 1.3 }
.arrow { fill: none; stroke: var(--fail); stroke-width: 1.6; marker-end: url(#arrow) }
.tip { fill: var(--fail) }
.waiting { fill: var(--card); stroke: var(--fail); stroke-width: 2 }
.returned { fill: var(--blank); stroke: var(--muted) }
)";

}  // namespace shardcheck::html
