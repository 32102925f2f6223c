# Reads the results of loads.sh, and prints an SVG chart with a bar for each server under each load.
include "tables";

def short: if . >= 10000 then "\(. / 1000 | round)k" else "\(. / 100 | round / 10)k" end;
def text($x; $y; $more; $words): "<text x='\($x)' y='\($y)'\($more)>\($words | @html)</text>";

{sync: "#0b6e75", flush: "#8fcfd3", syncing: "#57606a", lax: "#c4cad1"} as $colours
| (map(select($colours[.kind])) | group_by([.name, .load]) | map(.[0] + {msgs_per_sec: rate})) as $runs
| [$runs[] | select(.load == "pipelined")] | sort_by(-.msgs_per_sec) | map(.name) as $names
| ($names | length * 22 + 76) as $height
| "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 910 \($height)' font-family='sans-serif' font-size='13' fill='#1f2328'>",
  "<rect width='100%' height='100%' fill='#fff'/>",
  text(280; $height - 14; " fill='#57606a'"; "Jobs a second; each column has its own scale. Dark bars sync before they confirm."),
  ($names | to_entries[] | text(270; .key * 22 + 52; " text-anchor='end'"; .value)),
  (["single", "crowd", "pipelined"] | to_entries[] | (.key * 210 + 280) as $left | .value as $load
    | [$runs[] | select(.load == $load)] as $all
    | text($left; 24; " font-weight='bold'"; $load),
      ($all[] | .name as $name | ($names | index($name) * 22 + 40) as $top
        | (.msgs_per_sec / ($all | map(.msgs_per_sec) | max) * 160 | ceil) as $width
        | "<rect x='\($left)' y='\($top)' width='\($width)' height='15' fill='\($colours[.kind])'/>",
          text($left + $width + 5; $top + 12; ""; .msgs_per_sec | short))),
  "</svg>"
