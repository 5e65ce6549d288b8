//! `hatchway policy`.

use std::time::Duration;

use anyhow::Result;
use hatchway_client::Client;
use hatchway_node::settings::duration;
use hatchway_policy::Protocol;
use hatchway_policy::profile::parse_service_port;

use crate::print::{self, Output};

#[derive(clap::Args)]
pub struct Policy {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show the policy
    #[command(after_help = "Example:\n  hatchway policy show --json")]
    Show,
    /// Change what is named, and leave the rest. Streams on a port or protocol that it forbids end
    #[command(after_help = "Example:\n  hatchway policy set --forbid-port 22,25 --allow-protocol tcp")]
    Set {
        /// Close this port in every sandbox
        #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_service_port)]
        forbid_port: Vec<u16>,
        /// Undo --forbid-port
        #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_service_port)]
        allow_port: Vec<u16>,
        /// Close this protocol in every sandbox: http, websocket, h2c or tcp
        #[arg(long, value_name = "P", value_delimiter = ',')]
        forbid_protocol: Vec<Protocol>,
        /// Undo --forbid-protocol
        #[arg(long, value_name = "P", value_delimiter = ',')]
        allow_protocol: Vec<Protocol>,
        /// Whether no port may be public. Those that are close at once
        #[arg(long, value_name = "BOOL")]
        forbid_public: Option<bool>,
        /// Whether the ports of a sandbox that an E2B SDK creates are public unless it says otherwise
        #[arg(long, value_name = "BOOL")]
        e2b_public: Option<bool>,
        /// The longest life that a token can be given or extended to
        #[arg(long, value_name = "TIME", value_parser = duration)]
        longest_token_life: Option<Duration>,
    },
}

impl Policy {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut policy = client.policy().await?;
        if let Some(Verb::Set {
            forbid_port,
            allow_port,
            forbid_protocol,
            allow_protocol,
            forbid_public,
            e2b_public,
            longest_token_life,
        }) = self.verb
        {
            policy.forbidden_ports.retain(|port| !allow_port.contains(port));
            policy.forbidden_ports.extend(forbid_port);
            policy.forbidden_protocols.retain(|protocol| !allow_protocol.contains(protocol));
            policy.forbidden_protocols.extend(forbid_protocol);
            policy.forbid_public = forbid_public.unwrap_or(policy.forbid_public);
            policy.e2b_public = e2b_public.unwrap_or(policy.e2b_public);
            policy.longest_token_life = longest_token_life.unwrap_or(policy.longest_token_life);
            policy = client.set_policy(&policy).await?;
        }
        self.output.show(&policy, |policy| {
            print::fields([
                ("forbidden ports", print::list(Some(&policy.forbidden_ports), "")),
                ("forbidden protocols", print::list(Some(&policy.forbidden_protocols), "")),
                ("forbid public", policy.forbid_public.to_string()),
                ("e2b public", policy.e2b_public.to_string()),
                ("longest token life", humantime::format_duration(policy.longest_token_life).to_string()),
                ("shared network", policy.shared_network.to_string()),
            ])
        })
    }
}
