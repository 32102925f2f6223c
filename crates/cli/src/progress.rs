//! Progress bars. They show only where standard error is a terminal, and go away when they are
//! dropped.

use std::fmt;
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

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

/// Returns a bar for `total` items, which cannot all be done in less than `shortest`.
pub fn items(total: usize, shortest: Duration) -> ProgressBar {
    // The mean since the start is steadier than indicatif's own estimate, since items end in waves.
    let time_left = move |state: &ProgressState, to: &mut dyn fmt::Write| {
        let (done, elapsed) = (state.pos() as f64, state.elapsed());
        if done > 0.0 {
            let whole = elapsed.mul_f64(total as f64 / done).max(shortest);
            let _ = write!(to, ", {:#} left", HumanDuration(whole.saturating_sub(elapsed)));
        }
    };
    let bar = styled(ProgressBar::new(total as u64), "{wide_bar} {pos}/{len}{msg}{time_left}");
    let style = bar.style().with_key("time_left", time_left);
    bar.with_style(style)
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
