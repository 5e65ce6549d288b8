//! `hatchway token` and `hatchway capability`.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::token::{NewToken, Token};
use hatchway_client::Client;
use hatchway_node::settings::duration;
use hatchway_policy::profile::parse_service_port;
use hatchway_policy::{Access, Protocol, Purpose, SandboxId, Uid};

use crate::print::{self, Output};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Create a token. It survives moves and key rotation, and is shown this once
    #[command(after_help = "Example:\n  TOKEN=$(hatchway token create web --port 8000 --ttl 15m)")]
    Create {
        id: SandboxId,
        /// Only this port. With it and no --access, the token allows no control operation
        #[arg(long = "port", value_name = "N", value_delimiter = ',', value_parser = parse_service_port)]
        ports: Option<Vec<u16>>,
        /// Only this protocol: http, websocket, h2c or tcp
        #[arg(long = "protocol", value_name = "P", value_delimiter = ',')]
        protocols: Option<Vec<Protocol>>,
        /// Only this kind of control operation: exec, read or write
        #[arg(long, value_name = "A", value_delimiter = ',')]
        access: Option<Vec<Access>>,
        /// How long it lives [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        ttl: Option<Duration>,
    },
    /// List tokens that have not expired
    #[command(after_help = "Example:\n  hatchway token list web")]
    List {
        /// Every sandbox's, if absent
        id: Option<SandboxId>,
    },
    /// Let a token live for longer
    #[command(after_help = "Example:\n  hatchway token extend tok-5c1e0a7b9d3f2e8a4b6c --ttl 8h")]
    Extend {
        token_id: Uid,
        /// Counted from now
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
        ttl: Duration,
    },
    /// Revoke a token, and end its streams
    #[command(after_help = "Example:\n  hatchway token revoke tok-5c1e0a7b9d3f2e8a4b6c")]
    Revoke { token_id: Uid },
}

impl Verb {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { id, ports, protocols, access, ttl } => {
                let issued = client.create_token(&id, &NewToken { ports, protocols, access, ttl }).await?;
                output.issued(
                    &issued,
                    &issued.token,
                    format!("{} expires {}", issued.about.id, print::relative(issued.about.expires)),
                )
            }
            Self::List { id } => {
                let ids = match id {
                    Some(id) => vec![id],
                    None => client.sandboxes().await?.into_iter().map(|sandbox| sandbox.id).collect(),
                };
                let mut tokens = Vec::new();
                for id in ids {
                    tokens.extend(client.tokens(&id).await?);
                }
                output.show(&tokens, |tokens| table(tokens))
            }
            Self::Extend { token_id, ttl } => output.show(&client.extend_token(&token_id, ttl).await?, |token| {
                format!("{} expires {}", token.id, print::relative(token.expires))
            }),
            Self::Revoke { token_id } => {
                client.revoke_token(&token_id).await.map(|()| output.done(token_id, "revoked"))?
            }
        }
    }
}

fn table(tokens: &[Token]) -> String {
    let rows = tokens.iter().map(|Token { id, sandbox, scope, expires, .. }| {
        let (ports, protocols) =
            (print::list(scope.ports.as_ref(), "all"), print::list(scope.protocols.as_ref(), "all"));
        let access = print::list(scope.access.as_ref(), if scope.ports.is_some() { "none" } else { "all" });
        [id.to_string(), sandbox.to_string(), ports, protocols, access, print::relative(*expires)]
    });
    print::table(["id", "sandbox", "ports", "protocols", "access", "expires"], rows)
}

/// One port of one sandbox.
#[derive(clap::Args)]
pub struct Target {
    pub id: SandboxId,
    /// The port in the sandbox
    #[arg(long, value_name = "N", value_parser = parse_service_port)]
    port: u16,
    /// http, websocket, h2c or tcp
    #[arg(long, value_name = "P", default_value = "http")]
    protocol: Protocol,
}

impl Target {
    pub fn purpose(&self) -> Purpose {
        Purpose::ServicePort { port: self.port, protocol: self.protocol }
    }
}

pub async fn capability(target: Target, client: &Client, output: Output) -> Result<()> {
    let issued = client.capability(&target.id, target.purpose()).await?;
    let about = format!("For generation {}; expires {}", issued.execution.generation, print::relative(issued.expires));
    output.issued(&issued, &issued.capability, about)
}
