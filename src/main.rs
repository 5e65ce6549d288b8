//! The `hatchway` command: argument parsing and printing. The logic is in the crates that it calls.

mod cli;
mod commands;
mod connect;
mod print;

use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches};
use hatchway_api::secret::redact;
use hatchway_node::{listen, settings, telemetry};

use crate::cli::{Cli, Command};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let (error, failure) = match run() {
        Ok(status) => return ExitCode::from(status as u8),
        Err(error) if error.is::<Remote>() => (error, ExitCode::from(255)),
        Err(error) => (error, ExitCode::FAILURE),
    };
    match error.downcast::<clap::Error>() {
        Ok(help) if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Ok(usage) => {
            eprintln!("hatchway: {}", redact(&print::plain(&one_line(&usage))));
            ExitCode::from(2)
        }
        Err(error) => {
            eprintln!("hatchway: {}", redact(&print::plain(&format!("{error:#}"))));
            failure
        }
    }
}

/// Marks a failure of Hatchway's own, where other statuses belong to a command in a sandbox.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Remote(anyhow::Error);

fn run() -> Result<i32> {
    let args: Vec<_> = std::env::args_os().collect();
    let Cli { command } =
        Cli::from_arg_matches(&settings::parse(Cli::command(), cli::PARTS, connect::VARIABLES, &args)?)?;
    if matches!(
        command,
        Command::Control(_) | Command::Proxy(_) | Command::Netgtw(_) | Command::Bridge(_) | Command::Kube(_)
    ) {
        telemetry::start_logging();
        listen::raise_descriptor_limit();
    }
    // Gives back what parsing took, which is more than all that a bridge needs.
    mimalloc::collect(true);
    let remote = |error| Remote(error).into();
    let done = match command {
        Command::Exec(exec) => return on_one_thread(async { exec.run(&connect::client()?).await }).map_err(remote),
        Command::Shell(shell) => return on_one_thread(async { shell.run(&connect::client()?).await }).map_err(remote),
        Command::Env(output) => commands::env::run(output),
        Command::Proxy(settings) => hatchway_proxy::run(settings),
        Command::Control(settings) => tokio::runtime::Runtime::new()?.block_on(hatchway_control::run(settings)),
        Command::Netgtw(settings) => on_one_thread(hatchway_netgtw::run(settings)),
        Command::Bridge(settings) => on_one_thread(hatchway_netgtw::bridge::run(settings)),
        Command::Guest(settings) => on_one_thread(hatchway_guest::run(settings)),
        Command::Kube(settings) => on_one_thread(hatchway_kube::run(settings)),
        Command::Page { port } => on_one_thread(hatchway_local::page::serve(port)),
        Command::Up(up) => on_one_thread(up.run()),
        Command::Restore(restore) => on_one_thread(restore.run()),
        Command::Client(command) => on_one_thread(command.run()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hatchway", &mut script);
            print::line(String::from_utf8(script)?)
        }
    };
    done.map(|()| 0)
}

fn on_one_thread<T>(main: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(main);
    runtime.shutdown_background();
    result
}

/// The cause and the tip, without the usage that clap puts under them.
fn one_line(usage: &clap::Error) -> String {
    let text = usage.render().to_string();
    let paragraphs = text.split("\n\n").take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let paragraphs: Vec<_> = paragraphs.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    format!("{}; see --help", paragraphs.join("; ").trim_start_matches("error: ").replace("tip: ", ""))
}
