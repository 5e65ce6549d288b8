//! `hatchway status`, `receiver`, `join-token` and `api-key`.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::operator::{NewApiKey, NewJoinToken, Receiver, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_client::Client;
use hatchway_node::settings::duration;
use hatchway_policy::{Name, Uid};
use serde::Serialize;

use crate::print::{self, Output, or_dash};

const STAGES: [&str; 6] = ["admit", "resolve", "hold", "tunnel_open", "verify_bridge", "first_byte"];

#[derive(Serialize)]
struct Status {
    bundle_serial: u64,
    receivers: Vec<Receiver>,
}

pub async fn status(client: &Client, output: Output) -> Result<()> {
    let (bundle, receivers) = tokio::try_join!(client.bundle(), client.receivers())?;
    output.show(&Status { bundle_serial: bundle.serial, receivers }, |Status { bundle_serial, receivers }| {
        let time = |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let rows = STAGES.iter().flat_map(|stage| {
            receivers.iter().filter_map(move |receiver| {
                let it = receiver.report.stages.get(*stage)?;
                Some([
                    stage.to_string(),
                    receiver.name.to_string(),
                    it.count.to_string(),
                    time(it.p50_seconds),
                    time(it.p99_seconds),
                ])
            })
        });
        let stages = print::table(["stage", "receiver", "count", "p50", "p99"], rows);
        format!("Control publishes bundle {bundle_serial}.\n\n{}\n\n{stages}", table(receivers))
    })
}

fn table(receivers: &[Receiver]) -> String {
    let rows =
        receivers.iter().map(|Receiver { name, role, connected, last_seen, certificate_expires, report, .. }| {
            [
                name.to_string(),
                role.to_string(),
                if *connected { "connected".into() } else { format!("last seen {}", print::relative(*last_seen)) },
                report.bundle_serial.to_string(),
                format!("{:+}ms", report.clock_offset_ms),
                format!("{}ms", report.feed_lag_ms),
                print::relative(*certificate_expires),
                or_dash(report.address.as_ref()),
            ]
        });
    print::table(["receiver", "role", "feed", "bundle", "clock", "lag", "certificate expires", "address"], rows)
}

#[derive(clap::Subcommand)]
pub enum ReceiverVerb {
    /// List proxies and workers
    #[command(after_help = "Example:\n  hatchway receiver list")]
    List,
    /// Shut one out. A worker's sandboxes are left paused
    #[command(after_help = "Example:\n  hatchway receiver revoke worker-3")]
    Revoke { name: Name },
}

impl ReceiverVerb {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::List => output.show(&client.receivers().await?, |receivers| table(receivers)),
            Self::Revoke { name } => client.revoke_receiver(&name).await.map(|()| output.done(name, "revoked"))?,
        }
    }
}

#[derive(clap::Args)]
pub struct JoinToken {
    /// proxy or netgtw
    #[arg(long)]
    role: ReceiverRole,
    /// Only this name may join with it, replacing any receiver of that name [default: any free name]
    #[arg(long)]
    name: Option<Name>,
    /// How long it can be used [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    ttl: Option<Duration>,
}

impl JoinToken {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let Self { role, name, ttl } = self;
        let issued = client.create_join_token(&NewJoinToken { role, name, ttl }).await?;
        output.issued(&issued, &issued.token, format!("For a {role}; expires {}", print::relative(issued.expires)))
    }
}

#[derive(clap::Subcommand)]
pub enum ApiKeyVerb {
    /// Create a key. It is shown this once
    #[command(after_help = "Example:\n  hatchway api-key create --role orchestrator > orchestrator.key")]
    Create {
        /// operator, orchestrator or tenant
        #[arg(long)]
        role: Role,
        /// For the role tenant: whose sandboxes it sees
        #[arg(long)]
        tenant: Option<Name>,
    },
    /// List keys
    #[command(after_help = "Example:\n  hatchway api-key list")]
    List,
    /// Revoke a key, with the tokens that it made
    #[command(after_help = "Example:\n  hatchway api-key revoke key-5c1e0a7b9d3f2e8a4b6c")]
    Revoke { id: Uid },
}

impl ApiKeyVerb {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create { role, tenant } => {
                let issued = client.create_api_key(&NewApiKey { role, tenant }).await?;
                output.issued(&issued, &issued.key, format!("{} has the role {role}", issued.about.id))
            }
            Self::List => output.show(&client.api_keys().await?, |keys| {
                let rows = keys.iter().map(|key| {
                    [
                        key.id.to_string(),
                        key.role.to_string(),
                        or_dash(key.tenant.as_ref()),
                        print::relative(key.created),
                    ]
                });
                print::table(["id", "role", "tenant", "created"], rows)
            }),
            Self::Revoke { id } => client.revoke_api_key(&id).await.map(|()| output.done(id, "revoked"))?,
        }
    }
}
