//! The headline: CPU time of all proxy processes for each request, which on a saturated core is the inverse of
//! throughput. They are pinned to one core, and the load generator and the app share another.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hatchway_api::sandbox::Action;
use hatchway_policy::Protocol;
use hatchway_testkit::process::{self, Started, cost};
use hatchway_testkit::web::{BOTH, Visitor};
use hatchway_testkit::{App, Programs, Up, free_port, until};
use http::Version;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::{quantile, spread};

const NGINX: &str = "/usr/sbin/nginx";
const TEMPLATES: [(&str, &str); 4] = [
    ("app.conf", include_str!("../peers/app.conf")),
    ("ingress.conf", include_str!("../peers/ingress.conf")),
    ("gateway.conf", include_str!("../peers/gateway.conf")),
    ("check.lua", include_str!("../peers/check.lua")),
];

#[derive(clap::Args)]
pub struct Settings {
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// For each contender, in each round
    #[arg(long, default_value_t = 300_000)]
    requests: u64,
    /// Of each response's body. nginx takes up to 4,000
    #[arg(long, default_value_t = 1024)]
    bytes: usize,
}

struct Contender {
    name: &'static str,
    address: SocketAddr,
    /// Every process that is charged to it.
    hops: Vec<(String, i32)>,
}

pub async fn run(programs: Programs, settings: Settings) -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    let cores: Vec<_> = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
    let [proxy_core, .., load_core] = cores[..] else { anyhow::bail!("this needs two cores") };

    // Children inherit the core.
    pin(proxy_core)?;
    let up = Up::start(programs, &["--network", "host"], &[]).await;
    let (app, stale) = prepare_sandbox(&up).await?;
    let ports = [("@APP@", app.port), ("@INGRESS@", free_port()), ("@GATEWAY@", free_port())];
    write_configuration(&up, &app, &settings, ports).await?;
    let hops = ["ingress", "gateway"].map(|hop| (hop.to_owned(), nginx(&up, &format!("{hop}-main.conf"))));
    pin(load_core)?;
    let _app = nginx(&up, "app.conf");
    for (_, port) in ports {
        until("nginx listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    }

    let own = up.processes().into_iter().map(|process| (process.role, process.pid)).collect();
    let peer = hops.iter().map(|(hop, nginx)| (hop.clone(), nginx.pid())).collect();
    let contenders = [
        Contender { name: "Hatchway", address: up.running.https, hops: own },
        Contender { name: "nginx with Lua", address: ([127, 0, 0, 1], ports[1].1).into(), hops: peer },
    ];
    for contender in &contenders {
        prove_checks(contender, &app, &stale, settings.bytes).await?;
    }

    println!("CPU time for each request, in µs: median (least to greatest) of {} rounds\n", settings.rounds);
    for version in BOTH {
        let mut rounds = [Vec::new(), Vec::new()];
        for round in 0..=settings.rounds {
            // Both get the same request, so it holds what the peer can check. A token would be 500 bytes shorter.
            let visitor = app.pinned(Protocol::Http).await;
            for (contender, results) in contenders.iter().zip(&mut rounds) {
                // The first round only warms up.
                let requests = if round == 0 { 20_000 } else { settings.requests };
                let result = measure(contender, &visitor, version, requests, settings.bytes).await?;
                results.extend((round > 0).then_some(result));
            }
        }
        report(version, &contenders, &rounds);
    }
    Ok(())
}

fn pin(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core)?;
    Ok(sched_setaffinity(Pid::this(), &only)?)
}

/// Opens a port of `demo`'s for the app, and moves it once, to have a capability for a generation that has passed.
async fn prepare_sandbox(up: &Up) -> Result<(App, Visitor)> {
    let port = free_port();
    up.say(&["sandbox", "update", "demo", "--port", &port.to_string()]).await;
    let app = up.reach("demo", [port, 0], Default::default()).await;
    let stale = app.pinned(Protocol::Http).await;
    app.act(Action::Move).await;
    Ok((app, stale))
}

async fn write_configuration(up: &Up, app: &App, settings: &Settings, ports: [(&str, u16); 3]) -> Result<()> {
    let key = up.operator.bundle().await?.keys.remove(0).x;
    let mut values = vec![
        ("@DIR@", up.path("").display().to_string()),
        ("@BODY@", "x".repeat(settings.bytes)),
        ("@KEY@", key),
        ("@GENERATION@", app.show().await.generation.to_string()),
    ];
    values.extend(ports.map(|(name, port)| (name, port.to_string())));
    let write = |name: &str, template: &str| {
        std::fs::write(
            up.path(name),
            values.iter().fold(template.to_owned(), |text, (name, value)| text.replace(name, value)),
        )
    };
    for hop in ["ingress", "gateway"] {
        write(&format!("{hop}-main.conf"), &include_str!("../peers/nginx.conf").replace("@SERVER@", hop))?;
    }
    Ok(TEMPLATES.iter().try_for_each(|(name, template)| write(name, template))?)
}

fn nginx(up: &Up, configuration: &str) -> Started {
    assert!(Path::new(NGINX).exists(), "nginx is not installed; run `make bench`");
    Started::spawn(
        process::command(NGINX).args(["-e", "stderr", "-c"]).arg(up.path(configuration)),
        &up.path("nginx.log"),
    )
}

async fn prove_checks(contender: &Contender, app: &App, stale: &Visitor, bytes: usize) -> Result<()> {
    let good = app.pinned(Protocol::Http).await;
    let (message, _) = good.credential.rsplit_once('.').context("a capability")?;
    let (_, other_signature) = stale.credential.rsplit_once('.').context("a capability")?;
    let forged = good.holding(&format!("{message}.{other_signature}"));
    for (what, visitor, status) in
        [("a good capability", &good, 200), ("a bad signature", &forged, 401), ("an old generation", stale, 409)]
    {
        let reply = visitor.through(contender.address).get("/").await;
        ensure!(reply.status == status, "{} answered {} to {what}", contender.name, reply.status);
        ensure!(status != 200 || reply.text() == "x".repeat(bytes), "{} gave the wrong body", contender.name);
    }
    Ok(())
}

struct Round {
    /// In µs for each request, in the order of the contender's hops.
    cpu: Vec<f64>,
    thousands_a_second: f64,
}

async fn measure(
    contender: &Contender,
    visitor: &Visitor,
    version: Version,
    requests: u64,
    bytes: usize,
) -> Result<Round> {
    let mut h2load = tokio::process::Command::new("h2load");
    h2load.args(if version == Version::HTTP_2 { ["-c8", "-m8"] } else { ["-c64", "--h1"] });
    h2load.args([format!("-n{requests}"), format!("--connect-to={}", contender.address)]);
    h2load.args([
        "-N",
        "30",
        "-H",
        &format!("hatchway-token: {}", visitor.credential),
        &format!("https://{}/", visitor.host),
    ]);
    let cpu = || contender.hops.iter().map(|(_, pid)| cost(*pid).cpu).collect::<Vec<_>>();

    let (before, started) = (cpu(), Instant::now());
    let output = h2load.output().await.context("cannot run h2load; run `make bench`")?;
    let (after, took) = (cpu(), started.elapsed());
    let summary = String::from_utf8_lossy(&output.stdout);
    let all_right =
        [format!("{requests} succeeded"), format!("{requests} 2xx"), format!("({}) data", requests * bytes as u64)];
    ensure!(
        all_right.iter().all(|line| summary.contains(line)),
        "{} gave a wrong response:\n{summary}",
        contender.name
    );
    let cpu = after.iter().zip(before).map(|(after, before)| (*after - before).as_secs_f64() * 1e6 / requests as f64);
    Ok(Round { cpu: cpu.collect(), thousands_a_second: requests as f64 / took.as_secs_f64() / 1e3 })
}

fn report(version: Version, contenders: &[Contender; 2], rounds: &[Vec<Round>; 2]) {
    let totals =
        rounds.each_ref().map(|rounds| rounds.iter().map(|round| round.cpu.iter().sum()).collect::<Vec<f64>>());
    for ((contender, rounds), totals) in contenders.iter().zip(rounds).zip(&totals) {
        let median = |pick: &dyn Fn(&Round) -> f64| quantile(&rounds.iter().map(pick).collect::<Vec<_>>(), 0.5);
        let hops = contender.hops.iter().enumerate().map(|(at, (hop, _))| (hop, median(&|round| round.cpu[at])));
        let hops: Vec<_> = hops.filter(|(_, cpu)| *cpu >= 0.05).map(|(hop, cpu)| format!("{hop} {cpu:.1}")).collect();
        let rate = median(&|round| round.thousands_a_second);
        println!(
            "{version:?}  {:<15} {:<22} {rate:>4.0} thousand a second   {}",
            contender.name,
            spread(totals),
            hops.join(", ")
        );
    }
    println!(
        "{version:?}  Hatchway serves {:.2} times the requests a core\n",
        quantile(&totals[1], 0.5) / quantile(&totals[0], 0.5)
    );
}
