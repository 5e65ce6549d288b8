//! What a connection, a sandbox, a byte and a grant cost, by part.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use hatchway_api::token::NewToken;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{Cost, cost};
use hatchway_testkit::web::{echo, streamed};
use hatchway_testkit::{Programs, Up};
use http::Version;
use http_body_util::BodyExt;

const WEBSOCKETS: usize = 4000;
const HANDSHAKES: usize = 5000;
const SANDBOXES: usize = 100;
const TOKENS: usize = 5000;
const GIBIBYTES: u64 = 4;
const IDLE: Duration = Duration::from_secs(20);

pub async fn run(programs: Programs) -> Result<()> {
    let up = Up::start(programs, &[], &[]).await;
    let app = up.app("measured").await;
    let mut connection = app.visitor.connect(Version::HTTP_11).await;
    connection.get("/").await.generation();
    let kibibytes = |cost: &Cost| cost.private as f64 / 1024.0;
    let micros = |cost: &Cost| cost.cpu.as_secs_f64() * 1e6;
    println!("{:<44} {}", "", ROLES.map(|role| format!("{role:>9}")).concat());
    Meter { up: &up, before: BTreeMap::new() }.row("private KiB at rest, all processes", 1, kibibytes);

    let meter = Meter::start(&up);
    let mut sockets = Vec::new();
    for _ in 0..WEBSOCKETS {
        let mut socket = app.visitor.websocket().await;
        echo(&mut socket, "hello").await?;
        sockets.push(socket);
    }
    meter.row("private KiB for an idle WebSocket", WEBSOCKETS, kibibytes);

    let mut tokens = Vec::new();
    for _ in 0..TOKENS {
        tokens.push(up.operator.create_token(&app.id, &NewToken::default()).await?.token);
    }
    let (meter, shared) = (Meter::start(&up), app.visitor.connect(Version::HTTP_2).await);
    let firsts = stream::iter(&tokens).for_each_concurrent(16, async |token| {
        let mut connection = shared.share();
        let mut request = connection.request("GET", "/");
        request.headers_mut().unwrap().insert("hatchway-token", token.expose().parse().unwrap());
        connection.exchange(request, hatchway_testkit::web::full("")).await.unwrap().generation();
    });
    firsts.await;
    meter.row("CPU µs for a token's first request", TOKENS, micros);
    meter.row("private KiB for a cached grant", TOKENS, kibibytes);

    let meter = Meter::start(&up);
    for number in 0..SANDBOXES {
        up.app(&format!("idle-{number}")).await.visitor.get("/").await.generation();
    }
    meter.row("private KiB for a running sandbox", SANDBOXES, kibibytes);

    let meter = Meter::start(&up);
    tokio::time::sleep(IDLE).await;
    meter.row("CPU µs a second, with all that open and idle", IDLE.as_secs() as usize, micros);

    let meter = Meter::start(&up);
    // Each with an empty session cache, so that none is resumed.
    let ca = std::fs::read_to_string(&up.running.ca)?;
    stream::iter(0..HANDSHAKES)
        .for_each_concurrent(16, async |_| _ = app.visitor.trusting(&ca).get("/").await.generation())
        .await;
    meter.row("CPU µs for a request on a new TLS connection", HANDSHAKES, micros);

    let (meter, total) = (Meter::start(&up), GIBIBYTES << 30);
    let (mut body, mut pattern) = (connection.open(&format!("/download/{total}")).await, Pattern::default());
    while let Some(frame) = body.frame().await {
        pattern.check(&frame?.into_data().unwrap_or_default())?;
    }
    ensure!(pattern.0 == total, "the download was cut short");
    meter.row("CPU µs for a MiB downloaded", (total >> 20) as usize, micros);

    let meter = Meter::start(&up);
    let reply = connection
        .exchange(connection.request("POST", "/upload"), streamed(stream::iter(Pattern::pieces(total))))
        .await?;
    ensure!(reply.text() == total.to_string(), "the upload was cut short");
    meter.row("CPU µs for a MiB uploaded", (total >> 20) as usize, micros);
    Ok(())
}

const ROLES: [&str; 5] = ["proxy", "netgtw", "bridge", "guest", "control"];

struct Meter<'a> {
    up: &'a Up,
    before: BTreeMap<i32, Cost>,
}

impl<'a> Meter<'a> {
    fn start(up: &'a Up) -> Self {
        Self { up, before: up.processes().iter().map(|process| (process.pid, cost(process.pid))).collect() }
    }

    /// How much `measure` has grown since the start, for each of `count` things.
    fn row(&self, what: &str, count: usize, measure: impl Fn(&Cost) -> f64) {
        let processes = self.up.processes();
        let cells = ROLES.map(|role| {
            let pids = processes.iter().filter(|process| process.role == role).map(|process| process.pid);
            let grown: f64 = pids.map(|pid| measure(&cost(pid)) - self.before.get(&pid).map_or(0.0, &measure)).sum();
            format!("{:>9.1}", grown / count as f64)
        });
        println!("{what:<44} {}", cells.concat());
    }
}
