//! Measures the time and memory of checking costly and random bodies against schemas. It fails if a
//! check takes more than 100 ms or 50 MiB, plus as much again for each MiB of the body. Its one
//! argument is how many random schemas to try.
//!
//! Each costly case runs in a process of its own, so that other cases do not affect its peak
//! memory.

use std::process::{Command, ExitCode};
use std::time::Instant;

use millpond_core::Timestamp;
use millpond_schema::Validator;
use serde_json::Value;

#[path = "../../../crates/schema/tests/schemas/random.rs"]
mod random;

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MIB: usize = 1 << 20;
const SIZES: [usize; 3] = [40_000, MIB, 8 * MIB];

struct Cost {
    millis: f64,
    mib: f64,
    /// The time or the memory as a fraction of its limit, whichever is larger.
    share: f64,
    outcome: String,
}

fn main() -> ExitCode {
    let arguments: Vec<usize> =
        std::env::args().skip(1).map(|text| text.parse().expect("give a number")).collect();
    let is_within = match arguments[..] {
        [bytes, index] => {
            let cases = random::costly(bytes);
            let (name, schema, body) = &cases[index];
            report(name, body.len(), &measure(schema, body))
        }
        _ => costly() & seeded(arguments.first().map_or(2000, |count| *count as u64)),
    };
    if is_within { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs each costly case at each size in a child process. Returns whether all were within the
/// limits.
fn costly() -> bool {
    println!("{:28} {:>9} {:>8} {:>7} {:>6}  result", "case", "bytes", "ms", "MiB", "share");
    let program = std::env::current_exe().unwrap();
    let mut is_within = true;
    for bytes in SIZES {
        for index in 0..random::costly(0).len() {
            let arguments = [bytes, index].map(|number| number.to_string());
            is_within &= Command::new(&program).args(arguments).status().unwrap().success();
        }
    }
    is_within
}

/// Checks `count` random schemas, and prints the worst. Returns whether it was within the limits.
fn seeded(count: u64) -> bool {
    let costs = (0..count).map(|seed| {
        let random = &mut fastrand::Rng::with_seed(seed);
        let schema = random::schema(random, true);
        let deep_values =
            (0..random.choice([1, 1, 30, 1000]).unwrap()).map(|_| random::deep_body(random, 60));
        let body = deep_values.collect::<Value>().to_string();
        (seed, body.len(), measure(&schema, &body))
    });
    let worst = costs.max_by(|one, other| one.2.share.total_cmp(&other.2.share));
    worst.is_none_or(|(seed, bytes, cost)| {
        report(&format!("worst of {count}: seed {seed}"), bytes, &cost)
    })
}

fn measure(schema: &Value, body: &str) -> Cost {
    let validator = Validator::new("s", 1, Timestamp::default(), &schema.to_string());
    // The first check compiles the schema.
    let _ = validator.check_body(b"");
    // This resets the process's peak resident size, `VmHWM`.
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = resident_mib("VmRSS:");
    let began = Instant::now();
    let outcome = validator.check_body(body.as_bytes());
    let millis = began.elapsed().as_secs_f64() * 1000.0;
    let mib = resident_mib("VmHWM:") - before;
    let share = (millis / 100.0).max(mib / 50.0) / (1.0 + body.len() as f64 / MIB as f64);
    let outcome = outcome.map_or_else(|error| error.code().to_string(), |()| "passes".into());
    Cost { millis, mib, share, outcome }
}

fn report(name: &str, bytes: usize, Cost { millis, mib, share, outcome }: &Cost) -> bool {
    println!("{name:28} {bytes:9} {millis:8.1} {mib:7.1} {:5.0}%  {outcome}", share * 100.0);
    *share <= 1.0
}

fn resident_mib(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}
