//! `hatchway-guest`: the agent alone, small enough to put in every VM's image.

use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Hatchway's agent inside a sandbox
#[derive(Parser)]
#[command(
    name = "hatchway-guest",
    version,
    after_help = "Example:\n  hatchway-guest --vsock -- python3 -m http.server 8000"
)]
struct Cli {
    #[command(flatten)]
    settings: hatchway_guest::Settings,
}

fn main() -> ExitCode {
    let run = |Cli { settings }| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(hatchway_guest::run(settings));
        runtime.shutdown_background();
        result
    };
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("hatchway-guest: {error:#}");
    ExitCode::FAILURE
}
