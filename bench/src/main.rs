//! Benchmarks and soaks, on real processes. Each prints its figures, and fails if any response is wrong.

mod alone;
mod arena;
mod attacks;
mod capacity;
mod compared;
mod control;
mod cores;
mod load;
mod moves;
mod operations;
mod peers;
mod report;
mod soak;
mod vm;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use hatchway_testkit::Programs;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

#[derive(Parser)]
enum Command {
    /// The tables of docs/performance.md: beside the peers, alone, control, growth and attacks
    Tables(Selection),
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

#[derive(clap::Args)]
struct Selection {
    #[arg(default_values = ["peers", "alone", "control", "growth", "attacks"], value_parser = ["peers", "alone", "control", "growth", "attacks"])]
    tables: Vec<String>,
    /// Only those attacks and rows beside the peers whose names hold this
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Leave out the peers other than nginx
    #[arg(long)]
    nginx_only: bool,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long traffic is spread over many sandboxes. Each grant is renewed once in 60
    #[arg(long, default_value_t = 60)]
    spread_seconds: u64,
    /// Put the tables and the plot in the manual that is in this directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["only", "spread_seconds"])]
    docs: Option<PathBuf>,
}

impl Selection {
    fn has(&self, work: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|text| work.contains(text))
    }

    async fn run(&self, programs: Programs) -> Result<()> {
        for (name, programs) in self.tables.iter().zip(std::iter::repeat(programs)) {
            cores::Cores::find()?.pin_to_both()?;
            let table = match name.as_str() {
                "peers" => {
                    let peers = if self.nginx_only { vec![peers::Peer::Nginx] } else { peers::Peer::present() };
                    let arena = arena::Arena::start(programs, &peers).await?;
                    let rows = compared::run(&arena, self).await?;
                    let plot = report::plot(&rows, &arena.contenders);
                    self.docs.iter().try_for_each(|docs| std::fs::write(docs.join("performance.svg"), &plot))?;
                    report::comparison(&rows, &arena.contenders)
                }
                "alone" => alone::sundry(programs).await?,
                "control" => control::run(programs).await?,
                "growth" => alone::growth(programs).await?,
                _ => attacks::run(programs, self).await?,
            };
            println!("\n{table}");
            self.docs.iter().try_for_each(|docs| report::publish(docs, name, &table))?;
        }
        Ok(())
    }
}

fn runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn main() -> Result<()> {
    let own = std::env::current_exe()?;
    let programs = Programs {
        hatchway: own.with_file_name("hatchway"),
        witness: vec![own.display().to_string(), "witness".into()],
        environment: Vec::new(),
    };
    ensure!(programs.hatchway.exists(), "build it first, with `cargo build --release`");
    hatchway_node::listen::raise_descriptor_limit();
    match Command::parse() {
        Command::Tables(selection) => runtime()?.block_on(selection.run(programs)),
        Command::Moves(settings) => runtime()?.block_on(moves::run(programs, settings)),
        Command::Capacity => runtime()?.block_on(capacity::run(programs)),
        Command::Soak(settings) => runtime()?.block_on(soak::run(programs, settings)),
        Command::Operations => runtime()?.block_on(operations::run(programs)),
        Command::Vm => runtime()?.block_on(vm::run(programs)),
        Command::Witness { arguments } => hatchway_testkit::witness::main(arguments.into_iter()),
    }
}

/// Does `work` while `endless` runs on a thread of its own. If that ends first, it has failed.
async fn beside<T>(
    endless: impl Future<Output = Result<()>> + Send + 'static,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let stop = CancellationToken::new();
    let stopped = stop.clone();
    let thread =
        std::thread::spawn(move || runtime()?.block_on(stopped.run_until_cancelled(endless)).unwrap_or(Ok(())));
    let done = work.await;
    stop.cancel();
    thread.join().expect("it does not panic").and(done)
}

async fn median_of(rounds: usize, measure: impl AsyncFn() -> Result<f64>) -> Result<f64> {
    let mut values = Vec::new();
    for _ in 0..rounds {
        values.push(measure().await?);
    }
    Ok(quantile(&values, 0.5))
}

/// The value that `share` of them are at or under. The median of two is the lesser.
fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round_ties_even() as usize]
}

/// The median, and the least and the greatest.
fn spread(values: &[f64]) -> String {
    format!("{:.1} ({:.1} to {:.1})", quantile(values, 0.5), quantile(values, 0.0), quantile(values, 1.0))
}
