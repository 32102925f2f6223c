//! Checks that the manual's commands work, and that its links lead somewhere.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

fn path(page: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(page)
}

fn read(page: impl AsRef<Path>) -> String {
    std::fs::read_to_string(page).unwrap()
}

/// Runs a page's shell blocks, in order, against a fresh server.
fn run_recipes(before: &str, page: &str, after: &str) -> String {
    let dir = scratch();
    let server = Server::start(&dir);
    let page = read(path(page));
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    // The test's server stands in for the one that a reader starts with `cargo run`.
    let blocks = blocks.filter(|block| !block.starts_with("cargo run"));
    let script = blocks.collect::<String>().replace("1337", &server.port.to_string());
    let script = script.replace(" 61613 ", &format!(" {} ", server.stomp_port()));
    let binary = Path::new(env!("CARGO_BIN_EXE_millpond")).parent().unwrap();
    let path = format!("{}:{}", binary.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.current_dir(&dir).env("PATH", path).env("no_proxy", "*").env("MILLPOND_URL", server.url());
    bash.env("XDG_STATE_HOME", dir.path().join("state"));
    let output = run(
        bash.args(["-euo", "pipefail", "-c", &format!("exec 2>&1\n{before}\n{script}{after}")]),
        b"",
    );
    assert_eq!(output.status, 0, "{}", output.out);
    // A comment that starts with `>` shows what its command prints, up to an ellipsis.
    for shown in script.lines().filter_map(|line| line.strip_prefix("# > ")) {
        let expected = shown.split('…').next().unwrap();
        assert!(output.out.contains(expected), "{expected:?} is not in {}", output.out);
    }
    output.out
}

#[test]
fn the_readmes_examples_take_jobs_from_send_to_ack() {
    let out = run_recipes("echo text >'a b.log'", "README.md", "zcat 'a b.log.gz'");
    assert!(out.contains(r#"{"results":["ok"]}"#) && out.ends_with("text\n"), "{out}");
}

#[test]
fn the_manuals_recipes_work() {
    let pages = "access chronoqueue export incidents jobs keys-and-limits repair run schedules schemas sqs topics ttmp workers";
    for page in pages.split(' ') {
        let before = "millpond send emails hello --url ./jobs >/dev/null";
        assert!(!run_recipes(before, &format!("docs/{page}.md"), "").is_empty());
    }
}

#[test]
fn links_lead_to_files_and_headings_and_the_readme_lists_every_page() {
    let pages = std::fs::read_dir(path("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<_> = pages.filter(|page| page.extension().unwrap() == "md").collect();
    for page in &pages {
        let link = format!("(docs/{}) |", page.file_name().unwrap().display());
        assert!(read(path("README.md")).contains(&link), "the README lacks {link}");
    }
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in pages.into_iter().chain(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(path))
    {
        let text = read(&page);
        let prose: String = text.split("```").step_by(2).collect();
        for (link, _) in prose.split("](").skip(1).filter_map(|rest| rest.split_once(')')) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_part =
                || read(&target).lines().any(|it| it.starts_with('#') && anchor(it) == part);
            assert!(target.exists() && (part.is_empty() || has_part()), "{page:?} links to {link}");
        }
    }
}

/// The table of settings gives the API and the engines theirs, but these three are written by hand.
#[test]
fn every_setting_has_a_flag_a_field_in_the_dashboard_and_a_row_in_the_manual() {
    let mut help = Command::new(env!("CARGO_BIN_EXE_millpond"));
    let help = run(help.args(["queue", "set", "--help"]), b"").ok();
    let form = read(path("crates/server/src/dashboard/web/settings.js"));
    let manual = read(path("docs/lifecycle.md"));
    for name in serde_json::json!(millpond::Settings::default()).as_object().unwrap().keys() {
        let flag = format!("--{}", name.replace('_', "-").replace("labels", "label"));
        assert!(help.contains(&flag), "`queue set` has no {flag}");
        assert!(form.contains(&format!("[\"{name}\", ")), "the dashboard has no {name}");
        assert!(manual.contains(&format!("`{name}`")), "the manual has no {name}");
    }
}
