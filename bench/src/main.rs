//! Benchmarks and soaks, on real processes. Each prints its figures, and fails if any response is wrong.

mod capacity;
mod moves;
mod operations;
mod requests;
mod soak;
mod vm;

use anyhow::{Result, ensure};
use clap::Parser;
use hatchway_testkit::Programs;

#[derive(Parser)]
enum Command {
    /// CPU time for each request, beside nginx with Lua
    Requests(requests::Settings),
    /// What a move adds to a request, with many connections open
    Moves(moves::Settings),
    /// Memory for each connection and each sandbox, and CPU time for each byte and each grant
    Capacity,
    /// Requests and WebSockets across moves, rotations and revocations
    Soak(soak::Settings),
    /// Commands, keystrokes and copies, beside OpenSSH
    Operations,
    /// The time to link, idle memory and throughput, in a real VM
    Vm,
    #[command(hide = true)]
    Witness { arguments: Vec<String> },
}

fn main() -> Result<()> {
    let own = std::env::current_exe()?;
    let programs = Programs {
        hatchway: own.with_file_name("hatchway"),
        witness: vec![own.display().to_string(), "witness".into()],
        environment: Vec::new(),
    };
    ensure!(programs.hatchway.exists(), "build it first, with `cargo build --release`");
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match Command::parse() {
        Command::Requests(settings) => runtime()?.block_on(requests::run(programs, settings)),
        Command::Moves(settings) => runtime()?.block_on(moves::run(programs, settings)),
        Command::Capacity => runtime()?.block_on(capacity::run(programs)),
        Command::Soak(settings) => runtime()?.block_on(soak::run(programs, settings)),
        Command::Operations => runtime()?.block_on(operations::run(programs)),
        Command::Vm => runtime()?.block_on(vm::run(programs)),
        Command::Witness { arguments } => hatchway_testkit::witness::main(arguments.into_iter()),
    }
}

/// The value that `share` of them are at or under.
fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The median, and the least and the greatest.
fn spread(values: &[f64]) -> String {
    format!("{:.1} ({:.1} to {:.1})", quantile(values, 0.5), quantile(values, 0.0), quantile(values, 1.0))
}
