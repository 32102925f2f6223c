//! Progress bars. They show only where standard error is a terminal, and go away when they are
//! dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn none() -> ProgressBar {
    ProgressBar::hidden()
}

pub fn bytes(doing: &'static str, total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => {
            styled(ProgressBar::new(total), "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
        }
        None => styled(ProgressBar::no_length(), "{msg} {bytes}, {bytes_per_sec}"),
    }
    .with_message(doing)
}

pub fn jobs() -> ProgressBar {
    styled(ProgressBar::new(0), "{wide_bar} {pos}/{len} done{msg}, {elapsed}")
}

pub fn items(total: usize) -> ProgressBar {
    styled(ProgressBar::new(total as u64), "{wide_bar} {pos}/{len}{msg}, {eta} left")
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
