//! Requests and WebSockets through two proxies to several sandboxes, across moves, rotations and revocations. Each
//! app says for itself what reached it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_policy::Protocol;
use hatchway_testkit::load::Load;
use hatchway_testkit::process::cost;
use hatchway_testkit::web::{BOTH, close_code};
use hatchway_testkit::{App, Programs, Up};
use http::Version;

const SANDBOXES: usize = 4;

#[derive(clap::Args)]
pub struct Settings {
    #[arg(long, default_value_t = 5_000_000)]
    requests: u64,
    #[arg(long, default_value_t = 1000)]
    websockets: usize,
    #[arg(long, default_value_t = 1000)]
    moves: u64,
    /// It fails if it has not finished by then
    #[arg(long, default_value_t = 60)]
    minutes: u64,
}

pub async fn run(programs: Programs, settings: Settings) -> Result<()> {
    let up = Up::start(programs, &[], &[]).await;
    let (second, listening) = up.second_proxy().await;
    let proxies = [up.running.https, listening.0["https"]];
    let (load, mut apps) = (Load::default(), Vec::new());
    for number in 0..SANDBOXES {
        let app = up.app(&format!("soak-{number}")).await;
        let visitors = proxies.map(|proxy| app.visitor.through(proxy));
        for (visitor, version) in visitors.iter().zip(BOTH) {
            let shared = visitor.connect(Version::HTTP_2).await;
            for _ in 0..4 {
                load.requests(visitor.connect(Version::HTTP_11).await, app.id.as_str());
                load.requests(shared.share(), app.id.as_str());
            }
            load.events(visitor, version).await;
        }
        load.download(&visitors[number % 2], BOTH[number / 2 % 2]).await;
        load.upload(&visitors[number % 2], BOTH[number / 2 % 2]).await;
        for socket in 0..settings.websockets.div_ceil(SANDBOXES) {
            load.websocket(&visitors[socket % 2], 4096, Duration::from_millis(500)).await;
        }
        apps.push(app);
    }

    let started = Instant::now();
    let (mut rotations, mut revocations, mut samples) = (0, Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for moves in 1..=settings.moves {
        // Moves are spread over the requests, so that every one is under load.
        while load.counts.requests.load(Relaxed) < settings.requests * moves / settings.moves {
            load.progress().await;
            ensure!(started.elapsed().as_secs() < settings.minutes * 60, "it ran out of time");
        }
        apps[moves as usize % SANDBOXES].act(Action::Move).await;
        if moves % 10 == 0 {
            up.say(&["keys", "rotate"]).await;
            rotations += 1;
        }
        if moves % 100 == 5 {
            revocations.push(revoke(&up, &apps[0]).await?);
        }
        if moves % (settings.moves / 5).max(1) == 0 {
            let parts = up.processes().into_iter().filter(|part| part.role != "bridge" && part.name != "demo");
            for (name, pid) in parts.map(|part| (part.name, part.pid)).chain([("proxy-2".into(), second.pid())]) {
                let cost = cost(pid);
                samples.entry(name).or_default().push(format!("{:>4} {:>5}", cost.resident >> 20, cost.descriptors));
            }
            eprintln!("{moves} moves and {} requests in {:.0?}", load.counts.requests.load(Relaxed), started.elapsed());
        }
    }

    let failures = load.finish().await;
    let (mut posts, mut repeated, mut strays) = (0, 0, 0);
    for app in &apps {
        let tally = app.tally().await;
        (posts, repeated, strays) = (posts + tally.posts, repeated + tally.repeated, strays + tally.strays);
    }
    let counts = &load.counts;
    println!(
        "{} moves, {rotations} rotations and {} revocations in {:.0?}",
        settings.moves,
        revocations.len(),
        started.elapsed()
    );
    println!(
        "The slowest revocation of a key and a token ended their streams in {:.0?}",
        revocations.iter().max().unwrap_or(&Duration::ZERO)
    );
    println!(
        "{} requests, {} messages on {} WebSockets",
        counts.requests.load(Relaxed),
        counts.messages.load(Relaxed),
        settings.websockets
    );
    println!(
        "{} MiB in uploads and downloads, each of which lasted the whole run",
        counts.streamed_bytes.load(Relaxed) >> 20
    );
    println!(
        "{} failures. {} POSTs answered; the apps ran {posts}, {repeated} twice, and {strays} meant for another",
        failures.len(),
        counts.posts.load(Relaxed)
    );
    println!("\nResident MiB and descriptors at each fifth of the run. A sandbox's row is its guest.");
    samples.iter().for_each(|(name, samples)| println!("{name:<10} {}", samples.join("  |")));
    ensure!(failures.is_empty(), "{failures:#?}");
    ensure!(
        posts == counts.posts.load(Relaxed) && repeated + strays == 0,
        "a POST did not run exactly once, where it was meant to"
    );
    Ok(())
}

/// Revokes the signing key and a token, and times how long a stream under each outlives the first call.
async fn revoke(up: &Up, app: &App) -> Result<Duration> {
    let token = up.operator.create_token(&app.id, &NewToken::default()).await?;
    let mut under_token = app.visitor.holding(token.token.expose()).websocket().await;
    let mut under_key = app.pinned(Protocol::Websocket).await.websocket().await;
    let signing = up.operator.keys().await?.keys.remove(0).kid;
    let started = Instant::now();
    up.operator.revoke_key(&signing).await?;
    up.operator.revoke_token(&token.about.id).await?;
    ensure!(
        [close_code(&mut under_key).await, close_code(&mut under_token).await] == [Some(1008); 2],
        "a stream ended wrongly"
    );
    ensure!(started.elapsed() < Duration::from_secs(1), "a revocation took {:?}", started.elapsed());
    Ok(started.elapsed())
}
