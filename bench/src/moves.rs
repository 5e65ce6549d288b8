//! What a move adds to a request, with many connections open and an app that answers at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hatchway_api::sandbox::Action;
use hatchway_testkit::web::{BOTH, echo};
use hatchway_testkit::{Programs, Up, until};

use crate::{quantile, spread};

#[derive(clap::Args)]
pub struct Settings {
    #[arg(long, default_value_t = 50)]
    moves: usize,
    /// WebSockets that are parked and resumed by each move
    #[arg(long, default_value_t = 1000)]
    connections: usize,
}

pub async fn run(programs: Programs, settings: Settings) -> Result<()> {
    let up = Up::start(programs, &[], &[]).await;
    let app = up.app("moved").await;
    let mut sockets = Vec::new();
    for _ in 0..settings.connections {
        sockets.push(app.visitor.websocket().await);
    }
    // In µs.
    let slowest = Arc::new(AtomicU64::new(0));
    let mut clients = Vec::new();
    for version in BOTH {
        let (mut connection, slowest) = (app.visitor.connect(version).await, slowest.clone());
        clients.push(tokio::spawn(async move {
            loop {
                let started = Instant::now();
                connection.post("/").await.generation();
                slowest.fetch_max(started.elapsed().as_micros() as u64, Relaxed);
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }));
    }

    let (mut requests, mut moves) = (Vec::new(), Vec::new());
    for done in 1..=settings.moves {
        slowest.store(0, Relaxed);
        let started = Instant::now();
        app.act(Action::Move).await;
        moves.push(started.elapsed().as_secs_f64() * 1e3);
        let resumed = async || up.metric("proxy", "hatchway_tunnel_resumes_total", &["resumed"]).await as usize;
        until("every connection is resumed", async || resumed().await >= done * settings.connections).await;
        for socket in &mut sockets {
            echo(socket, "still here").await?;
        }
        requests.push(slowest.load(Relaxed) as f64 / 1e3);
    }
    ensure!(!clients.iter().any(|client| client.is_finished()), "a request failed");
    clients.iter().for_each(|client| client.abort());
    println!(
        "{} moves with {} WebSockets open, in ms: median (least to greatest)\n",
        settings.moves, settings.connections
    );
    println!("the whole move, as its caller sees it   {}", spread(&moves));
    println!("the slowest request during each move    {}, p90 {:.1}", spread(&requests), quantile(&requests, 0.9));
    println!("\nThe slowest request includes the orchestrator's own time, between the drain and the registration.");
    Ok(())
}
