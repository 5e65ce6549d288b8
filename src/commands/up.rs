//! `hatchway up`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hatchway_local::{Network, Ready, Running, Settings};
use hatchway_node::listen;

use crate::connect::up_dir;
use crate::print::{self, Output};

#[derive(clap::Args)]
pub struct Up {
    /// Where its state and its logs are kept [default: $HATCHWAY_DIR, or hatchway in the XDG state directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    settings: Settings,
}

impl Up {
    pub async fn run(self) -> Result<()> {
        let stop = listen::told_to_stop()?;
        let dir = up_dir(self.dir.clone())?;
        let up = hatchway_local::Up::prepare(&dir, &self.settings)?;
        let serving = async {
            let ready = up.start(&self.settings).await?;
            eprintln!("{}", self.caveat(&ready));
            self.output.show(&ready.running, |_| self.welcome(&ready, &dir))?;
            std::future::pending().await
        };
        let result = tokio::select! {
            failed = serving => failed,
            () = stop => Ok(()),
        };
        up.stop().await;
        result
    }

    fn caveat(&self, ready: &Ready) -> &'static str {
        match (self.settings.network, ready.network) {
            (_, Network::Isolated) => {
                "Sandboxes here run as you. Each has its own loopback, and nothing else is isolated."
            }
            (Network::Host, _) => {
                "Sandboxes here run as you and share this machine's network, so only listed ports are open."
            }
            (Network::Isolated, _) => {
                "The kernel refused a network namespace. Sandboxes here run as you and share this machine's network, \
                 so only listed ports are open."
            }
        }
    }

    fn welcome(&self, ready: &Ready, dir: &Path) -> String {
        let Running { https, domain, ca, .. } = &ready.running;
        let port = ready.demo_port.map_or("PORT".into(), |port| port.to_string());
        let host = format!("{port}-demo.{domain}:{}", https.port());
        let address = match https.ip() {
            ip if ip.is_unspecified() => "127.0.0.1".into(),
            ip if ip.is_ipv6() => format!("'[{ip}]'"),
            ip => ip.to_string(),
        };
        let token = ready.demo_token.expose();
        let commands = match self.dir {
            Some(_) => format!("Other commands find it with HATCHWAY_DIR={}", quoted(dir)),
            None => "Try `hatchway sandbox move demo` in another terminal".into(),
        };
        let link = ready.demo_link.as_ref().map(|link| format!("So does this, in a browser:\n\n{}\n\n", link.expose()));
        format!(
            "Hatchway is up. This reaches the sandbox `demo`:\n\n\
             curl --cacert {} --resolve {host}:{address} -H 'Hatchway-Token: {token}' https://{host}/\n\n\
             {}{commands}. Logs are in {}. Ctrl-C stops everything.",
            quoted(ca),
            link.unwrap_or_default(),
            print::plain(&dir.join("logs").display().to_string()),
        )
    }
}

fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
