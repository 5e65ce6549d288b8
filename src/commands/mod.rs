//! What each command asks of control, and how it prints the answer.

pub mod backup;
pub mod env;
pub mod exec;
mod explain;
mod files;
mod fleet;
mod keys;
mod policy;
mod reach;
mod sandbox;
mod session;
pub mod shell;
mod token;
pub mod up;

use anyhow::Result;

use crate::connect;
use crate::print::Output;

/// A command's own arguments, and `--json`.
#[derive(clap::Args)]
pub struct With<T: clap::Args> {
    #[command(flatten)]
    arguments: T,
    #[command(flatten)]
    output: Output,
}

/// A command that has verbs, and `--json`.
#[derive(clap::Args)]
pub struct Verbs<T: clap::Subcommand> {
    #[command(subcommand)]
    verb: T,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
pub enum ClientCommand {
    /// Create, show, pause, move and delete sandboxes
    #[command(after_help = "Example:\n  hatchway sandbox create web --port 8000 -- python3 -m http.server 8000")]
    Sandbox(Verbs<sandbox::Verb>),
    /// Create, extend and revoke a sandbox's access tokens
    #[command(after_help = "Example:\n  hatchway token create web --port 8000 --ttl 15m")]
    Token(Verbs<token::Verb>),
    /// Make a link that opens one port in a browser
    #[command(after_help = "Example:\n  hatchway url web 8000 --ttl 8h")]
    Url(With<reach::Url>),
    /// Carry raw TCP to a port in a sandbox
    #[command(
        after_help = "Examples:\n  hatchway forward db 5432\n  ssh -o ProxyCommand='hatchway forward web 22 --stdio' user@web"
    )]
    Forward(With<reach::Forward>),
    /// Copy files and directories to a sandbox, or from one
    #[command(after_help = "Examples:\n  hatchway cp ./project web:\n  hatchway cp web:project/out.log .")]
    Cp(files::Copy),
    /// Print each change in a sandbox's directory
    #[command(after_help = "Example:\n  hatchway watch web project --recursive")]
    Watch(With<files::Watch>),
    /// Sign a capability, which reaches the current execution and no other
    #[command(after_help = "Example:\n  hatchway capability web --port 8000 --protocol websocket")]
    Capability(With<token::Target>),
    /// Show each check's verdict on the token or capability on standard input
    #[command(after_help = "Example:\n  hatchway explain web --port 8000 < token.txt")]
    Explain(With<token::Target>),
    /// Show the proxies and workers, and how long each stage of a request takes
    #[command(after_help = "Example:\n  hatchway status")]
    Status(Output),
    /// List, rotate and revoke signing keys
    #[command(after_help = "Example:\n  hatchway keys rotate")]
    Keys(Verbs<keys::Verb>),
    /// Show or change the limits that the operator puts on every sandbox
    #[command(after_help = "Example:\n  hatchway policy set --forbid-port 22 --longest-token-life 7d")]
    Policy(policy::Policy),
    /// Create, list and revoke API keys
    #[command(after_help = "Example:\n  hatchway api-key create --role tenant --tenant acme")]
    ApiKey(Verbs<fleet::ApiKeyVerb>),
    /// Create a token for a proxy or a netgtw to join with
    #[command(after_help = "Example:\n  hatchway join-token --role netgtw --name worker-3 > join.token")]
    JoinToken(With<fleet::JoinToken>),
    /// List and revoke proxies and workers
    #[command(after_help = "Example:\n  hatchway receiver revoke worker-3")]
    Receiver(Verbs<fleet::ReceiverVerb>),
    /// Save a copy of control's store, while it runs
    #[command(after_help = "Example:\n  hatchway backup monday.db")]
    Backup(With<backup::Backup>),
}

impl ClientCommand {
    pub async fn run(self) -> Result<()> {
        let client = &connect::client()?;
        match self {
            Self::Sandbox(Verbs { verb, output }) => verb.run(client, output).await,
            Self::Token(Verbs { verb, output }) => verb.run(client, output).await,
            Self::Url(With { arguments, output }) => arguments.run(client, output).await,
            Self::Forward(With { arguments, output }) => arguments.run(client, output).await,
            Self::Cp(copy) => copy.run(client).await,
            Self::Watch(With { arguments, output }) => arguments.run(client, output).await,
            Self::Capability(With { arguments, output }) => token::capability(arguments, client, output).await,
            Self::Explain(With { arguments, output }) => explain::run(arguments, client, output).await,
            Self::Status(output) => fleet::status(client, output).await,
            Self::Keys(Verbs { verb, output }) => verb.run(client, output).await,
            Self::Policy(policy) => policy.run(client).await,
            Self::ApiKey(Verbs { verb, output }) => verb.run(client, output).await,
            Self::JoinToken(With { arguments, output }) => arguments.run(client, output).await,
            Self::Receiver(Verbs { verb, output }) => verb.run(client, output).await,
            Self::Backup(With { arguments, output }) => arguments.run(client, output).await,
        }
    }
}
