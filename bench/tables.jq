# Reads the results of run.sh, and prints $page with the tables between its markers rewritten.

def grouped: round | tostring | gsub("(?<digit>\\d)(?=(\\d{3})+$)"; "\(.digit),");
def two_places: . * 100 | round / 100;
def row: "| \(map(tostring) | join(" | ")) |";
def table($head; rows): [($head | row), "|\($head | map("---|") | add)", (rows | row)] | join("\n");
def mb: "\(. / 1e6 | grouped) MB/s";

. as $runs
| def one($kind): first($runs[] | select(.kind == $kind));
  def on($load): [$runs[] | select(.load == $load)];
  def best($kinds; $load): [on($load)[] | select(.kind | IN($kinds[]))] | max_by(.msgs_per_sec);
  def at_least($what; $ratio; $target):
    [$what, ($ratio | two_places), "at least \($target)", if $ratio >= $target then "met" else "**missed**" end];
  def at_most($what; $value; $target):
    [$what, ($value | two_places), "at most \($target)", if $value <= $target then "met" else "**missed**" end];

  # The load generator shares the cores, so it has a ceiling: its rate against a server that does nothing. Reaching 0.8
  # of that ceiling also counts as meeting the target.
  def beside($kind; $load; $peer; $target):
    best([$kind]; $load) as $ours
    | ($ours.msgs_per_sec / best([if $kind == "native" then "nothing-native" else "nothing" end]; $load).msgs_per_sec) as $share
    | at_least("\($ours.name | ltrimstr("millpond, ")), \($load), to \($peer.name)"; $ours.msgs_per_sec / $peer.msgs_per_sec; $target)
    | if .[3] == "met" then .
      elif $share >= 0.8 then .[3] = "met, at \($share | two_places) of the ceiling"
      else .[3] += ", at \($share | two_places) of the ceiling" end;
  def rate($kind; $against): one($kind).msgs_per_sec / one($against).msgs_per_sec;
  def p99($kind): [on("paced")[] | select(.kind == $kind).e2e_us.p99] | min;

  {
    loads: table(["jobs a second (the server's µs of CPU a job)", "single", "crowd", "pipelined"];
      on("single") | sort_by(.name | startswith("millpond") | not)[].name as $name
      | [$name] + [("single", "crowd", "pipelined") as $load | on($load)[] | select(.name == $name)
          | (.msgs_per_sec | grouped) + if .proto == "pgmq" then "" else " (\(.server_cpu_us_per_msg * 10 | round / 10))" end]),

    latency: table(["µs from send to receive", "median", "99th percentile", "worst"];
      on("paced") | sort_by(.e2e_us.p99)[] | [.name, (.e2e_us | .p50, .p99, .max | grouped)]),

    scale: table(["", "measured", "compared with"];
      ["ten million waiting", "\(one("backlog").msgs_per_sec | grouped) jobs/s", "\(one("empty").msgs_per_sec | grouped) on a queue that starts empty"],
      ["10,000 queues: pipelined, native API", "\(one("many").msgs_per_sec | grouped) jobs/s", "\(one("one").msgs_per_sec | grouped) on one"],
      ["10,000 queues: crowd, STOMP", "\(one("many-stomp").msgs_per_sec | grouped) jobs/s", "\(one("one-stomp").msgs_per_sec | grouped) on one"],
      ["64 KiB bodies, STOMP", (one("large").msgs_per_sec * 65536 | mb), "\(one("bare-large").bytes_per_sec | mb) for bare writes and syncs of 4 MiB"],
      ["`Broker` in process", "\(one("process").msgs_per_sec | grouped) jobs/s, \(one("process").bytes_per_sec | mb) of journal",
        "\(one("bare-batch").bytes_per_sec | mb) for bare writes and syncs of one batch, \(one("bare-sync").bytes_per_sec | mb) if they are the size of its average sync"]),

    targets: table(["", "measured", "target", ""];
      ("crowd", "pipelined" | beside("sync"; .; best(["lax"]; .); 1)),
      (["single", 2], ["crowd", 1.5], ["pipelined", 4] | beside("sync"; .[0]; best(["syncing"]; .[0]); .[1])),
      (["single", 1.2], ["crowd", 1.2], ["pipelined", 3] | beside("flush"; .[0]; best(["syncing", "lax"]; .[0]); .[1])),
      beside("native"; "pipelined"; first(on("pipelined")[] | select(.kind == "syncing" and .proto == "redis")); 4),
      at_most("99th percentile, to the best syncing peer's"; p99("sync") / p99("syncing"); 1),
      at_most("the same, while it compacts"; p99("compacting") / p99("syncing"); 1),
      at_least("in process: journal bytes, to bare writes of one batch"; one("process").bytes_per_sec / one("bare-batch").bytes_per_sec; 0.7),
      at_most("bytes of journal for a job, in addition to its body"; one("process").bytes_per_job - 256; 100),
      at_least("ten million waiting: jobs a second, to a queue that starts empty"; rate("backlog"; "empty"); 0.8),
      at_most("bytes of anonymous memory for each of them"; one("filled").bytes_each; 64),
      at_most("the same, after a restart and a pipelined run"; one("churned").bytes_each; 64),
      at_most("seconds from `kill -9` to the first delivery"; one("restart").ms / 1000; 3),
      at_least("64 KiB bodies, to bare writes"; one("large").msgs_per_sec * 65536 / one("bare-large").bytes_per_sec; 0.6),
      at_least("10,000 queues, to one: pipelined"; rate("many"; "one"); 0.7),
      at_least("the same: crowd"; rate("many-stomp"; "one-stomp"); 0.7))
  }
| reduce to_entries[] as {$key, $value} ($page;
    "<!-- run.sh: \($key) -->\n" as $marker
    | split($marker) as [$before, $after]
    | ($after | split("<!-- end -->")) as $rest
    | $before + $marker + $value + "\n<!-- end -->" + ($rest[1:] | join("<!-- end -->")))
