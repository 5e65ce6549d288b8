//! The commands.

use clap::{Parser, Subcommand};

use crate::commands::{ClientCommand, backup, exec, shell, up};
use crate::print::Output;

/// Those that take their settings from variables and a file too.
pub const PARTS: &[&str] = &["control", "proxy", "netgtw", "bridge", "guest", "kube"];

/// A data plane that binds every request to one signed execution of a sandbox
#[derive(Parser)]
#[command(name = "hatchway", version, max_term_width = 120)]
#[command(after_help = "Example:\n  hatchway up --port 8000 -- python3 -m http.server 8000")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run everything on this machine, with one sandbox
    #[command(after_help = "Example:\n  hatchway up --port 8000 -- python3 -m http.server 8000")]
    Up(up::Up),
    /// Print the variables that point this command and the E2B SDKs at a running `up`
    #[command(after_help = "Example:\n  eval \"$(hatchway env)\"")]
    Env(Output),
    /// Run a command in a sandbox, and exit with its status, or with 255 if Hatchway fails
    #[command(after_help = "Example:\n  hatchway exec web -- sh -c 'ls | wc -l'")]
    Exec(exec::Exec),
    /// Open a terminal in a sandbox. It survives moves
    #[command(after_help = "Example:\n  hatchway shell web")]
    Shell(shell::Shell),
    #[command(flatten)]
    Client(ClientCommand),
    /// Make a backup control's store again, with every credential revoked
    #[command(after_help = "Example:\n  hatchway restore monday.db --state-dir /var/lib/hatchway")]
    Restore(backup::Restore),
    /// Run control, which records executions and signs capabilities
    #[command(after_help = "Example:\n  hatchway control --state-dir /var/lib/hatchway --listen 0.0.0.0:7400")]
    Control(hatchway_control::Settings),
    /// Run a proxy, which clients connect to
    #[command(
        after_help = "Example:\n  hatchway proxy --control https://control:7400 --name edge-1 --state-dir state \\\n    \
        --join-token-file join.token --domain sandboxes.example --cert-file cert.pem --key-file key.pem"
    )]
    Proxy(hatchway_proxy::Settings),
    /// Run a netgtw, the gateway beside the sandboxes
    #[command(
        after_help = "Example:\n  hatchway netgtw --control https://control:7400 --name worker-1 --state-dir state \\\n    \
        --join-token-file join.token --listen 192.0.2.7:7401"
    )]
    Netgtw(hatchway_netgtw::Settings),
    /// Run a bridge, which hands one VMM's socket to netgtw
    #[command(after_help = "Example:\n  hatchway bridge --sandbox web --activation boot-1 --socket bridge.sock \
        --vsock v.sock --vmm-pid 4242")]
    Bridge(hatchway_netgtw::bridge::Settings),
    /// Run the agent inside a sandbox
    #[command(after_help = "Example:\n  hatchway guest --socket v.sock -- python3 -m http.server 8000")]
    Guest(hatchway_guest::Settings),
    /// Run the Kubernetes controller, which makes pods into executions
    #[command(
        after_help = "Example:\n  hatchway kube --control https://control:7400 --control-ca-file ca.pem \\\n    \
        --api-key-file orchestrator.key --namespace sandboxes=acme"
    )]
    Kube(hatchway_kube::Settings),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(hatchway completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Serve the page that `up` shows when it is given no command
    #[command(hide = true)]
    Page { port: u16 },
}
