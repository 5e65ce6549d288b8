//! The other proxies, each as an ingress and a gateway, and the app behind them all. Their settings are in `peers/`.

use std::net::SocketAddr;

use hatchway_testkit::process::{self, Started};
use hatchway_testkit::{Up, free_port, until};

use crate::arena::Site;

const NGINX: &str = "/usr/sbin/nginx";
const HAPROXY: &str = "/usr/sbin/haproxy";
const INGRESS_FIELDS: &str = "proxy_set_header Host $http_host; proxy_set_header X-Forwarded-For $remote_addr; \
    proxy_set_header X-Forwarded-Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;";
const GATEWAY_FIELDS: &str = "proxy_set_header Host $http_host; proxy_set_header Hatchway-Token \"\";";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Peer {
    Nginx,
    Haproxy,
    Envoy,
}

pub struct Setting<'a> {
    pub up: &'a Up,
    pub sites: &'a [Site],
    /// The public key that capabilities are signed under.
    pub key: String,
}

impl Peer {
    pub fn present() -> Vec<Self> {
        [Self::Nginx, Self::Haproxy].into_iter().chain(which::which("envoy").ok().map(|_| Self::Envoy)).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx with Lua",
            Self::Haproxy => "HAProxy, no checks",
            Self::Envoy => "Envoy",
        }
    }
}

impl Setting<'_> {
    pub async fn start_app(&self) -> Started {
        std::fs::write(self.up.path("65536"), "x".repeat(65_536)).unwrap();
        let bodies =
            [("@100@", &*"x".repeat(100)), ("@1024@", &*"x".repeat(1024))].map(|(name, body)| (name, body.to_owned()));
        let file = self.write("app.conf", include_str!("../peers/app.conf"), &bodies);
        self.start(NGINX, &["-e", "stderr", "-c", &file], self.sites[0].port).await
    }

    /// Where clients reach it, and its ingress and gateway.
    pub async fn start_peer(&self, peer: Peer) -> (SocketAddr, Vec<Started>) {
        let ([ingress, gateway], mut hops) = ([free_port(), free_port()], Vec::new());
        for (hop, port, is_ingress) in [("ingress", ingress, true), ("gateway", gateway, false)] {
            let pick = |of_ingress: &str, of_gateway: &str| if is_ingress { of_ingress } else { of_gateway }.to_owned();
            let values = [
                ("@LOCATIONS@", include_str!("../peers/nginx-locations.conf").into()),
                ("@NEXT@", pick("https://gateway", "http://app-@PORT@")),
                ("@FIELDS@", pick(INGRESS_FIELDS, GATEWAY_FIELDS)),
                ("@CLUSTER@", pick("gateway", "app-@PORT@")),
                ("@HOP@", hop.into()),
                ("@IS_INGRESS@", is_ingress.to_string()),
                ("@LISTEN@", port.to_string()),
                ("@INGRESS@", ingress.to_string()),
                ("@GATEWAY@", gateway.to_string()),
            ];
            let write = |name: &str, template: &str| self.write(&name.replace("HOP", hop), template, &values);
            hops.push(match peer {
                Peer::Nginx => {
                    write("check.lua", include_str!("../peers/check.lua"));
                    let own =
                        pick(include_str!("../peers/nginx-ingress.conf"), include_str!("../peers/nginx-gateway.conf"));
                    write("nginx-HOP.conf", &own);
                    let file = write("HOP.conf", include_str!("../peers/nginx.conf"));
                    self.start(NGINX, &["-e", "stderr", "-c", &file], port).await
                }
                Peer::Haproxy => {
                    let pem =
                        ["cert", "key"].map(|part| std::fs::read(self.up.path(&format!("up/tls/{part}.pem"))).unwrap());
                    std::fs::write(self.up.path("both.pem"), pem.join(&b'\n')).unwrap();
                    let own = pick(
                        include_str!("../peers/haproxy-ingress.cfg"),
                        include_str!("../peers/haproxy-gateway.cfg"),
                    );
                    self.start(HAPROXY, &["-f", &write("HOP.cfg", &own)], port).await
                }
                Peer::Envoy => {
                    let file = write("HOP.yaml", include_str!("../peers/envoy.yaml"));
                    self.start(
                        "envoy",
                        &["--concurrency", "1", "--disable-hot-restart", "-l", "warn", "-c", &file],
                        port,
                    )
                    .await
                }
            });
        }
        (([127, 0, 0, 1], ingress).into(), hops)
    }

    /// What stands between `@EACH@` and `@END@` is repeated for each site.
    fn write(&self, name: &str, template: &str, values: &[(&str, String)]) -> String {
        let fill = |text: &str, values: &[(&str, String)]| {
            values.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value))
        };
        let shared = [("@DIR@", self.up.path("").display().to_string()), ("@KEY@", self.key.clone())];
        let mut text = String::new();
        for section in fill(&fill(template, values), &shared).split("@END@\n") {
            let (once, each) = section.split_once("@EACH").unwrap_or((section, "\n"));
            let (which, each) = each.split_once('\n').unwrap();
            text += once;
            for site in self.sites.iter().filter(|site| which != " PLAIN@" || !site.is_witness) {
                let own = [("@ID@", site.id.to_string()), ("@HOST@", site.host()), ("@PORT@", site.port.to_string())];
                text += &fill(each, &own).replace("@GENERATION@", &site.generation.to_string());
            }
        }
        std::fs::write(self.up.path(name), text).unwrap();
        self.up.path(name).display().to_string()
    }

    async fn start(&self, program: &str, arguments: &[&str], port: u16) -> Started {
        assert!(which::which(program).is_ok(), "{program} is not installed; run `make bench`");
        let started = Started::spawn(process::command(program).args(arguments), &self.up.path("peers.log"));
        until(&format!("{program} listens"), async || {
            assert!(process::is_alive(started.pid()), "{program} has exited");
            std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
        })
        .await;
        started
    }
}
