//! `millpond run`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;

use super::*;

/// Notes each start in the file `ran`. The item `wait` then waits for the pipe `gate` if there is
/// one, and the item `bad` fails unless there is a file `mended`.
const SCRIPT: &str = r#"echo "$1" >>ran
    case $1 in
    wait) [ ! -p gate ] || { echo half; echo >started; read _ <gate; };;
    bad) [ -e mended ] || { echo 'no luck' >&2; exit 3; };;
    esac"#;

fn command(dir: &Path, arguments: &[&str]) -> Command {
    let mut command = millpond(dir);
    command.env("PATH", std::env::var("PATH").unwrap()).env("HOME", dir).arg("run").args(arguments);
    command
}

fn batch(dir: &tempfile::TempDir, arguments: &[&str], list: impl AsRef<[u8]>) -> Output {
    run(&mut command(dir.path(), arguments), list.as_ref())
}

fn scripted(dir: &tempfile::TempDir, flags: &[&str], list: &str) -> Output {
    batch(dir, &[flags, &["-j1", "sh", "-c", SCRIPT, "sh"]].concat(), list)
}

/// Starts a run of [`SCRIPT`], and returns once it has got to the item `wait`.
fn start_waiting(dir: &tempfile::TempDir, flags: &[&str], list: &str) -> WorkProcess {
    fifo(dir, "gate");
    let started = fifo(dir, "started");
    let mut command = command(dir.path(), &[flags, &["-j1", "sh", "-c", SCRIPT, "sh"]].concat());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(list.as_bytes()).unwrap();
    fs::read(&started).unwrap();
    fs::remove_file(started).unwrap();
    WorkProcess { stderr: BufReader::new(child.stderr.take().unwrap()).lines(), child }
}

fn open_gate(dir: &tempfile::TempDir) {
    fs::write(dir.path().join("gate"), "\n").unwrap();
}

/// Returns the items that have started since the last call, and removes the gate.
fn ran(dir: &tempfile::TempDir) -> String {
    let ran = fs::read_to_string(dir.path().join("ran")).unwrap();
    fs::write(dir.path().join("ran"), "").unwrap();
    let _ = fs::remove_file(dir.path().join("gate"));
    ran.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn records(dir: &tempfile::TempDir) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(dir.path().join(".local/state/millpond/batches")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn placeholders_stand_for_parts_of_the_item() {
    let dir = scratch();
    let words = ["-j1", "echo", "{} {.} {/} {//} {/.} {#} {%} {{}} {{/}} {x} {"];
    assert_eq!(
        batch(&dir, &words, "logs.d/a.tar.gz\n.bashrc\n/b/\n{/}\n").ok(),
        "logs.d/a.tar.gz logs.d/a.tar a.tar.gz logs.d a.tar 1 1 {} {/} {x} {\n\
         .bashrc .bashrc .bashrc . .bashrc 2 1 {} {/} {x} {\n\
         /b/ /b/ b / b 3 1 {} {/} {x} {\n\
         {/} {/} } { } 4 1 {} {/} {x} {\n"
    );
    assert_eq!(batch(&dir, &["--", "echo", "-n", "{#}:"], "a").ok(), "1: a");
    assert_eq!(batch(&dir, &["echo"], "").ok(), "");
}

#[test]
fn an_item_is_any_bytes_and_no_shell_reads_it() {
    let dir = scratch();
    let names: [&[u8]; 4] = [b"$(touch x); `touch x`", b"two\nlines\r", b"caf\xe9", b" "];
    batch(&dir, &["-0", "touch", "{}.seen"], names.join(&0)).ok();
    batch(&dir, &["touch"], b"na\xefve\n").ok();
    for name in names.map(|name| [name, b".seen"].concat()).iter().chain([&b"na\xefve".into()]) {
        assert!(dir.path().join(OsStr::from_bytes(name)).exists(), "{}", name.escape_ascii());
    }

    let script = ["-j1", "env", "bash", "-o", "pipefail", "-ec", "echo {} '{/.}'"];
    assert_eq!(batch(&dir, &script, "a/é-1.txt\n").ok(), "a/é-1.txt é-1\n");
    let refused = batch(&dir, &script, "fine\n$(touch x)\n");
    assert_eq!(refused.out, "");
    refused.fails(1, "item 2, $(touch x): it has the character '$'");
    for shell in [
        "bash -ceuo pipefail",
        "bash -c -O extglob +x",
        "/bin/sh -e -c --",
        "flock f ionice -c 3 sh -c",
    ] {
        let words: Vec<_> = shell.split(' ').chain(["echo {}"]).collect();
        batch(&dir, &words, "a;touch x").fails(1, "the shell could read as code");
    }
    assert!(!dir.path().join("x").exists());
    assert_eq!(batch(&dir, &["sh", "-c", "{}"], "echo a | tr a b\n").ok(), "b\n");
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let dir = scratch();
    let utf16 = "\u{feff}é\r\n b \r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = ["é\n b ", "\u{feff}é\r\n\r\n \t\r\n b \r\n", "é\r b \r", "\né\n\u{feff} b \n\n"];
    for list in texts.map(|text| text.as_bytes().to_vec()).into_iter().chain([utf16]) {
        assert_eq!(batch(&dir, &["-j1", "printf", "[%s]"], list).ok(), "[é][ b ]");
    }
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    let dir = scratch();
    batch(&dir, &["echo"], "a\0b\0").fails(1, "give -0");
    batch(&dir, &["-0", "echo"], "a\nb\n").fails(1, "leave out -0");
    batch(&dir, &["echo"], format!("a\n{}", "b".repeat(100_001))).fails(1, "item 2, bbb");
    batch(&dir, &["gzip {} >{}.gz"], "a").fails(2, "no shell reads the command");
    batch(&dir, &["echo", ":::", "a"], "").fails(2, "standard input");
    batch(&dir, &["--rate", "fast", "echo"], "a").fails(2, "--rate takes");
    batch(&dir, &["--rate", "0/1s", "echo"], "a").fails(2, "rate");
    batch(&dir, &["--timeout", "0s", "echo"], "a").fails(2, "--timeout");
    batch(&dir, &["--url", "./jobs", "echo"], "a").fails(2, "millpond work");
    batch(&dir, &["no-such-program"], "a\nb\n").fails(1, "cannot run \"no-such-program\"");
    batch(&dir, &["{}"], "no-such-program\ntrue\n").fails(1, "1 of 2 items done");
    let mut endless = command(dir.path(), &["echo"]);
    let endless = endless.stdin(fs::File::open("/dev/zero").unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&endless.stderr).contains("over 256 MiB"));
}

#[test]
fn each_items_output_stays_together() {
    let dir = scratch();
    fifo(&dir, "turn");
    // Both commands begin before either goes on, and each writes more than is held in memory.
    let script = r#"echo "$1 begins"
        if [ "$1" = a ]; then echo >turn; else cat turn >/dev/null; fi
        yes "$1" | head -n 600000; printf 'slot %s,' "$2""#;
    let out = batch(&dir, &["-j2", "sh", "-c", script, "sh", "{}", "{%}"], "a\nb\n").ok();
    let whole =
        |item, slot| format!("{item} begins\n{}slot {slot},", format!("{item}\n").repeat(600_000));
    let (a, b) = (whole("a", 1), whole("b", 2));
    assert!(out == format!("{a}{b}") || out == b + &a);
}

#[test]
fn failed_items_are_listed_and_are_all_that_the_next_run_does() {
    let dir = scratch();
    let output = scripted(&dir, &["--json"], "a\nbad\nb\n");
    assert!(
        output.err.contains("1 item failed:\n  bad: exit status 3: no luck\n"),
        "{}",
        output.err
    );
    let failed = json!([{"item": "bad", "error": "exit status 3: no luck"}]);
    let summary: serde_json::Value = serde_json::from_str(&output.out).unwrap();
    assert_eq!(summary, json!({"done": 2, "skipped": 0, "failed": failed, "left": 0}));
    output.fails(1, "2 of 3 items done");
    assert_eq!(ran(&dir), "a bad b");

    scripted(&dir, &["--retries", "2"], "a\nbad\nb\n").fails(1, "has done 2 of 3 items");
    assert_eq!(ran(&dir), "bad bad bad");
    scripted(&dir, &["--from-scratch"], "a\nbad\nb\n").fails(1, "2 of 3 items done");
    assert_eq!(ran(&dir), "a bad b");

    fs::write(dir.path().join("mended"), "").unwrap();
    scripted(&dir, &[], "a\nbad\nb\n").ok();
    assert_eq!(ran(&dir), "bad");
    assert!(records(&dir).is_empty());
    let again = scripted(&dir, &[], "a\nbad\nb\n");
    assert_eq!((again.status, &*again.err, &*ran(&dir)), (0, "", "a bad b"));
}

#[test]
fn one_at_a_time_output_is_in_order_and_the_advice_keeps_it_from_being_overwritten() {
    let script = "printf $1; [ $1 != 2 ]";
    let output = batch(&scratch(), &["-j1", "--json", "sh", "-c", script, "sh"], "1\n2\n3\n4\n");
    assert!(output.out.starts_with("1234\n{"), "{}", output.out);
    output.fails(1, "with >>");
}

#[test]
fn more_commands_run_at_once_than_the_usual_limit_on_open_files_allows() {
    let dir = scratch();
    // Each command waits until all have started.
    let script = r#"ulimit -Sn 64; seq 40 | "$0" run -j40 sh -c '
        echo >>started; until [ $(wc -l <started) = 40 ]; do sleep 0.2; done'"#;
    let mut shell = Command::new("sh");
    shell.current_dir(&dir).env("XDG_STATE_HOME", dir.path());
    run(shell.args(["-c", script, env!("CARGO_BIN_EXE_millpond")]), b"").ok();
}

#[test]
fn a_different_batch_skips_nothing() {
    let dir = scratch();
    scripted(&dir, &[], "a\nbad\n").fails(1, "1 of 2");
    ran(&dir);
    scripted(&dir, &[], "a\nbad\nc\n").fails(1, "2 of 3");
    batch(&dir, &["-j1", "sh", "-c", SCRIPT, "other"], "a\nbad\n").fails(1, "1 of 2");
    assert_eq!(ran(&dir), "a bad c a bad");
    let elsewhere = scratch();
    let mut same = command(dir.path(), &["-j1", "sh", "-c", SCRIPT, "sh"]);
    run(same.current_dir(&elsewhere), b"a\nbad\n").fails(1, "1 of 2");
    assert_eq!(ran(&elsewhere), "a bad");

    assert_eq!(records(&dir).len(), 4);
    for record in records(&dir) {
        let long_ago = SystemTime::now() - Duration::from_hours(31 * 24);
        fs::File::open(record).unwrap().set_modified(long_ago).unwrap();
    }
    scripted(&dir, &[], "a\nbad\n").fails(1, "1 of 2");
    assert_eq!((&*ran(&dir), records(&dir).len()), ("a bad", 1));
}

#[test]
fn only_the_last_attempts_output_is_printed() {
    let dir = scratch();
    let script =
        "echo out $MILLPOND_ATTEMPT; echo err $MILLPOND_ATTEMPT >&2; [ $MILLPOND_ATTEMPT = 2 ]";
    let output = batch(&dir, &["--retries", "5", "sh", "-c", script], "a");
    let note = "millpond: item \"a\" failed (exit status 1) on attempt 1; it will be retried";
    assert_eq!(output.err, format!("err 1\n{note}\nerr 2\n"));
    assert_eq!(output.ok(), "out 2\n");
}

#[test]
fn after_a_crash_what_is_left_is_done_and_a_second_run_meanwhile_is_refused() {
    let dir = scratch();
    let list = "a\nbad\nwait\nb\n";
    let first = start_waiting(&dir, &[], list);
    scripted(&dir, &[], list).fails(1, "running already");
    assert_eq!(batch(&dir, &["echo"], "another batch").ok(), "another batch\n");
    drop(first);
    assert_eq!(ran(&dir), "a bad wait");

    fs::write(dir.path().join("mended"), "").unwrap();
    let output = scripted(&dir, &[], list);
    assert!(
        output.err.contains("has done 1 of 4 items, so this one does and prints only the other 3")
    );
    output.ok();
    assert_eq!(ran(&dir), "bad wait b");
}

#[test]
fn ctrl_c_finishes_the_running_item_and_a_second_one_leaves_it_for_the_next_run() {
    for is_stopped in [false, true] {
        let dir = scratch();
        let list = "a\nwait\nb\n";
        let mut first = start_waiting(&dir, &[], list);
        first.signal(Signal::INT);
        first.wait_for("finishing the running jobs");
        if is_stopped {
            first.signal(Signal::INT)
        } else {
            open_gate(&dir)
        }
        let end = first.wait_for("stopped with");
        assert!(end.contains(if is_stopped { "1 of 3" } else { "2 of 3" }), "{end}");
        let out = std::io::read_to_string(first.child.stdout.take().unwrap()).unwrap();
        assert_eq!(out, if is_stopped { "" } else { "half\n" });
        assert_eq!((first.status(), &*ran(&dir)), (1, "a wait"));

        scripted(&dir, &[], list).ok();
        assert_eq!(ran(&dir), if is_stopped { "wait b" } else { "b" });
    }
}

#[test]
fn a_batch_whose_output_was_cut_off_starts_again() {
    let dir = scratch();
    let mut first = start_waiting(&dir, &[], "a\nwait\nb\n");
    drop(first.child.stdout.take());
    open_gate(&dir);
    first.wait_for("the output was closed");
    assert_eq!(first.status(), 1);
    ran(&dir);
    scripted(&dir, &[], "a\nwait\nb\n").ok();
    assert_eq!(ran(&dir), "a wait b");
}

#[test]
fn a_timeout_ends_the_command_before_its_retry_starts() {
    let dir = scratch();
    let script =
        r#"trap 'echo ended >>ran; exit 0' TERM; echo began >>ran; echo so far; sleep 60 & wait"#;
    let output = batch(&dir, &["--timeout", "1s", "--retries", "1", "sh", "-c", script], "a");
    assert_eq!((&*output.out, &*ran(&dir)), ("so far\n", "began ended began ended"));
    output.fails(1, "  a: timed out after 1s");
}

#[test]
fn a_rate_spreads_the_starts() {
    let began = Instant::now();
    batch(&scratch(), &["-j8", "--rate", "2/500ms", "true"], "1\n2\n3\n4\n5\n").ok();
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[test]
fn the_dashboard_shows_the_items_and_cannot_add_any() {
    let dir = scratch();
    let mut running = start_waiting(&dir, &["--http", "0"], "a\nwait\nb\nc\n");
    let url = running.wait_for("the dashboard is at");
    let url = url.split_whitespace().last().unwrap();
    let cli =
        |words: &[&str]| run(millpond(dir.path()).env("MILLPOND_URL", url).args(words), b"").ok();
    let page = run(Command::new("curl").args(["-sf", "--noproxy", "*", url]), b"").ok();
    assert!(page.contains("<title>"), "{page}");
    assert!(cli(&["queue", "peek", "items", "--state", "leased"]).contains("wait"));
    cli(&["send", "items", "intruder", "--id", "+3", "--priority", "9"]);
    cli(&["send", "items", "intruder", "--priority", "9"]);
    cli(&["cancel", "items", "4"]);
    open_gate(&dir);
    running.wait_for("stopped with 3 of 4 items done");
    assert_eq!((running.status(), &*ran(&dir)), (1, "a wait b"));
}
