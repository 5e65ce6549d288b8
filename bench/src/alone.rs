//! What has no peer: first requests, threads, starting, and how costs grow.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::token::NewToken;
use hatchway_policy::Protocol;
use hatchway_testkit::manual::Manual;
use hatchway_testkit::process::cost;
use hatchway_testkit::web::{close_code, echo};
use hatchway_testkit::{Programs, Up, free_port, until};
use http::Version;

use crate::arena::{Arena, MANY};
use crate::load::{self, Line};
use crate::peers::Peer;
use crate::report::{figure, table};
use crate::{median_of, quantile};

fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

pub async fn sundry(programs: Programs) -> Result<String> {
    let start = median_of(5, async || {
        let (started, port) = (Instant::now(), free_port());
        let (listed, command) = (
            port.to_string(),
            [&programs.witness[..], &["demo".into(), port.to_string(), "0".into(), "tally".into()]].concat(),
        );
        let arguments: Vec<_> =
            ["--port", &listed, "--"].into_iter().chain(command.iter().map(String::as_str)).collect();
        let up = Up::start(programs.clone(), &arguments, &[]).await;
        let app = up.reach("demo", [port, 0], Default::default()).await;
        until("it answers", async || app.visitor.get("/").await.status == 200).await;
        Ok(millis(started))
    })
    .await?;

    let arena = Arena::start(programs, &[]).await?;
    let (up, site) = (&arena.up, arena.site("web"));
    let command = median_of(21, async || {
        let started = Instant::now();
        up.say(&["sandbox", "show", "web"]).await;
        Ok(millis(started))
    })
    .await?;

    let visitor = arena.visitor(site, "");
    let (mut line, mut first, mut warm) = (Line::open(&visitor).await?, Vec::new(), Vec::new());
    for token in arena.tokens(site, 500).await? {
        let request = load::small(&visitor.holding(&token));
        first.push(line.get(&request).await?);
        warm.push(line.get(&request).await?);
    }
    let [first, warm] = [first, warm].map(|times| quantile(&times, 0.5) / 1e3);

    arena.cores.pin_to_both()?;
    let mut proxies = Vec::new();
    for threads in ["1", "2"] {
        let mut flags = up.receiver_flags(ReceiverRole::Proxy, &format!("threads-{threads}")).await;
        flags.insert("threads", threads.into());
        proxies.push((up.start_part("proxy", &flags).await, Vec::new()));
    }
    for _ in 0..5 {
        for ((proxy, listening), costs) in &mut proxies {
            let visitor =
                arena.pinned("web", Protocol::Http, &arena.contenders[0]).await?.through(listening.0["https"]);
            let before = cost(proxy.pid()).cpu;
            let count = load::h2load(&visitor, Version::HTTP_11, 1024, 60_000, &[]).await?;
            costs.push((cost(proxy.pid()).cpu - before).as_secs_f64() * 1e6 / count as f64);
        }
    }
    let [one, two] = [0, 1].map(|at| quantile(&proxies[at].1, 0.5));
    let threads = format!("{:+.0}%: {} µs against {}", (two / one - 1.0) * 100.0, figure(two), figure(one));
    let rows = [
        [
            "a first request with a new token, over a warm one".into(),
            format!("{:.2} ms", first - warm),
            "under 2 ms".into(),
        ],
        ["a proxy's CPU for a request on two threads, over one".into(), threads, "within 15%".into()],
        ["`up`, from its start to the first response".into(), format!("{start:.0} ms"), "under 1 s".into()],
        ["`hatchway sandbox show`".into(), format!("{} ms", figure(command)), "under 30 ms".into()],
    ];
    Ok(table(&["", "median", "target"], rows))
}

/// The same request, move and revocation, among a tenth of the sandboxes, tokens and streams and then among all.
pub async fn growth(programs: Programs) -> Result<String> {
    let arena = Arena::start(programs, &[Peer::Nginx]).await?;
    let (hatchway, operator, web) = (&arena.contenders[0], &arena.up.operator, arena.site("web"));
    // Moved by hand, since `up`'s own driver looks at every process on the machine to freeze a sandbox.
    let moved = Manual::create(&arena.up, "moved").await;
    let launch = moved.launch(&arena.up, "worker-1").await;
    let (mut requests, mut open, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for sites in [&arena.many()[..MANY / 10], &arena.many()[MANY / 10..]] {
        for site in sites {
            arena.create(site).await?;
            let visitor = arena.visitor(site, "");
            requests.extend(arena.tokens(site, 50).await?.iter().map(|token| load::small(&visitor.holding(token))));
        }
        for site in ["echo-0", "echo-1"].map(|id| arena.site(id)) {
            let visitor = arena.visitor(site, &arena.tokens(site, 1).await?[0]);
            open.extend(load::websockets(&visitor, "/echo", 19 * sites.len()).await?);
        }
        let visitor = arena.visitor(web, &arena.tokens(web, 1).await?[0]);
        load::flat_out(&visitor, &requests, |done| done >= requests.len()).await?;

        // Until that use has been reported, and the links that it went on have been pinged.
        tokio::time::sleep(Duration::from_secs(6)).await;
        let idle = arena.cpu(hatchway, async {
            tokio::time::sleep(Duration::from_secs(10)).await;
            Ok(10)
        });
        let idle = idle.await?.whole() / 1e4;
        // Beside nginx, which has not grown, since the machine's speed drifts by more than is looked for.
        let request = median_of(7, async || {
            let mut costs = Vec::new();
            for contender in &arena.contenders {
                let visitor = arena.pinned("web", Protocol::Http, contender).await?;
                costs.push(
                    arena.cpu(contender, load::h2load(&visitor, Version::HTTP_11, 1024, 30_000, &[])).await?.whole(),
                );
            }
            Ok(100.0 * costs[0] / costs[1])
        })
        .await?;
        let moving = median_of(21, async || {
            let (mut socket, generation) = (moved.app.visitor.websocket().await, moved.app.show().await.generation);
            let started = Instant::now();
            arena.up.orchestrator.drain(&moved.app.id, generation, None).await?;
            moved.register(&arena.up, &launch, if generation % 2 == 0 { "worker-1" } else { "worker-2" }).await;
            echo(&mut socket, "moved").await.map(|()| millis(started))
        })
        .await?;
        let revoking = median_of(21, async || {
            let site = arena.site("echo-0");
            let token = operator.create_token(&site.id, &NewToken::default()).await?;
            let mut socket = arena.visitor(site, token.token.expose()).websocket().await;
            let started = Instant::now();
            operator.revoke_token(&token.about.id).await?;
            ensure!(close_code(&mut socket).await == Some(1008), "it ended wrongly");
            Ok(millis(started))
        })
        .await?;
        let counts = [requests.len() / 50, requests.len(), open.len()].map(|count| count.to_string());
        rows.push(counts.into_iter().chain([request, moving, revoking, idle].map(figure)));
    }
    let head = [
        "sandboxes",
        "grants",
        "streams",
        "a request, % of nginx's CPU",
        "a move, ms",
        "a revocation, ms",
        "idle, % of a core",
    ];
    Ok(table(&head, rows))
}
