//! The work that every contender is given. In each figure, less is better.

use std::time::{Duration, Instant};

use anyhow::Result;
use hatchway_policy::Protocol;
use hatchway_testkit::process::cost;
use hatchway_testkit::web::BOTH;
use http::Version;
use rustls::HandshakeKind;

use crate::arena::{Arena, Contender, Sample};
use crate::load::{self, Line};
use crate::report::Row;
use crate::{Selection, quantile};

const TOKENS_EACH: usize = 50;
const CPU: &str = "µs of CPU";
const BROWSER: [&str; 12] = [
    "user-agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/156.0.0.0 Safari/537.36",
    "accept: */*",
    "accept-encoding: gzip, deflate, br, zstd",
    "accept-language: en-GB,en;q=0.9",
    r#"sec-ch-ua: "Chromium";v="156", "Not=A?Brand";v="24""#,
    "sec-ch-ua-mobile: ?0",
    r#"sec-ch-ua-platform: "Linux""#,
    "sec-fetch-site: same-origin",
    "sec-fetch-mode: no-cors",
    "sec-fetch-dest: script",
    "referer: https://app.example/projects/42/editor?tab=preview",
    "cookie: session=3f2a9c1e7b5d4086a1c3e5f7092b4d6f8a0c2e4f; theme=dark; _ga=GA1.1.1234567890.1700000000",
];

struct Contest<'a> {
    arena: &'a Arena,
    selection: &'a Selection,
    rows: Vec<Row>,
}

pub async fn run(arena: &Arena, selection: &Selection) -> Result<Vec<Row>> {
    let mut contest = Contest { arena, selection, rows: Vec::new() };
    // First, while no process has memory to spare.
    contest.idle_memory().await?;
    let memory = contest.rows.pop();
    contest.requests().await?;
    contest.streams().await?;
    contest.latency().await?;
    // Last, since it adds 200 sandboxes.
    contest.spread().await?;
    Ok(contest.rows.into_iter().chain(memory).collect())
}

impl Contest<'_> {
    fn add(&mut self, work: &str, unit: &'static str, target: f64, samples: Vec<Vec<Sample>>) {
        let row = Row { work: work.into(), unit, target, samples };
        row.print(&self.arena.contenders);
        self.rows.push(row);
    }

    /// The contenders alternate. `measure` is also given a tenth of its usual size, once, to warm up.
    async fn rounds(
        &mut self,
        (work, unit, target): (&str, &'static str, f64),
        size: u64,
        measure: impl AsyncFn(&Contender, u64) -> Result<Sample>,
    ) -> Result<()> {
        if !self.selection.has(work) {
            return Ok(());
        }
        let mut samples = vec![Vec::new(); self.arena.contenders.len()];
        // The headline has more.
        let rounds = self.selection.rounds * if work.starts_with("1 KiB") { 3 } else { 1 };
        for round in 0..=rounds {
            for (contender, samples) in self.arena.contenders.iter().zip(&mut samples) {
                let sample = measure(contender, if round == 0 { size / 10 } else { size }).await?;
                samples.extend((round > 0).then_some(sample));
            }
        }
        self.add(work, unit, target, samples);
        Ok(())
    }

    async fn requests(&mut self) -> Result<()> {
        let (arena, body) = (self.arena, self.arena.up.path("body").display().to_string());
        std::fs::write(&body, [b'y'; 4096])?;
        let browser: Vec<_> = BROWSER.into_iter().flat_map(|field| ["-H", field]).collect();
        for (what, target, bytes, count, more) in [
            ("1 KiB responses", 3.0, 1024, 60_000, &[][..]),
            ("100 B responses", 2.0, 100, 40_000, &[]),
            ("64 KiB responses", 2.0, 65_536, 6_400, &[]),
            ("a 4 KiB POST", 2.0, 1024, 25_000, &["-d", &body]),
            ("a browser's headers and cookie", 2.0, 1024, 30_000, &browser),
        ] {
            for (version, name) in BOTH.into_iter().zip(["HTTP/1.1", "HTTP/2"]) {
                self.rounds((&format!("{what}, {name}"), CPU, target), count, async |contender, count| {
                    let visitor = arena.pinned("web", Protocol::Http, contender).await?;
                    arena.cpu(contender, load::h2load(&visitor, version, bytes, count, more)).await
                })
                .await?;
            }
        }
        let ca = std::fs::read_to_string(&arena.up.running.ca)?;
        for (what, kind) in [("full", HandshakeKind::Full), ("resumed", HandshakeKind::Resumed)] {
            self.rounds(
                (&format!("a new TLS connection for each request, {what}"), CPU, 1.5),
                1600,
                async |contender, count| {
                    let visitor = arena.pinned("web", Protocol::Http, contender).await?;
                    arena.cpu(contender, load::handshakes(&visitor, &ca, kind, count)).await
                },
            )
            .await?;
        }
        Ok(())
    }

    async fn streams(&mut self) -> Result<()> {
        let arena = self.arena;
        for (what, path, bytes, each) in [("64 B", "/echo", 64, 600), ("16 KiB", "/echo-large", 16_384, 150)] {
            self.rounds((&format!("WebSocket echo, {what}"), CPU, 1.5), each, async |contender, each| {
                let visitor = arena.pinned("echo-0", Protocol::Websocket, contender).await?;
                arena.cpu(contender, load::echoes(&mut load::websockets(&visitor, path, 64).await?, bytes, each)).await
            })
            .await?;
        }
        for (work, is_upload) in [("one large download", false), ("one large upload", true)] {
            self.rounds((work, "µs of CPU a MiB", 1.0), 500, async |contender, mebibytes| {
                let visitor = arena.pinned("echo-0", Protocol::Http, contender).await?;
                let mut line = Line::open(&visitor).await?;
                match is_upload {
                    true => arena.cpu(contender, line.upload(&visitor, mebibytes)).await,
                    false => arena.cpu(contender, line.download(&visitor, mebibytes)).await,
                }
            })
            .await?;
        }
        Ok(())
    }

    async fn latency(&mut self) -> Result<()> {
        let arena = self.arena;
        self.rounds(("median latency on one connection", "µs", 1.0), 3000, async |contender, count| {
            let visitor = arena.pinned("web", Protocol::Http, contender).await?;
            let (mut line, request, mut times) = (Line::open(&visitor).await?, load::small(&visitor), Vec::new());
            for _ in 0..count {
                times.push(line.get(&request).await?);
            }
            Ok(quantile(&times, 0.5).into())
        })
        .await?;

        let peer = arena.pinned("web", Protocol::Http, &arena.contenders[1]).await?;
        let started = Instant::now();
        let peak =
            load::h2load(&peer, Version::HTTP_11, 1024, 30_000, &[]).await? as f64 / started.elapsed().as_secs_f64();
        self.rounds(("p99 at 70% of nginx's peak rate", "µs", 2.0), 2000, async |contender, millis| {
            let visitor = arena.pinned("web", Protocol::Http, contender).await?;
            Ok(quantile(&load::paced(&visitor, 0.7 * peak, Duration::from_millis(millis)).await?, 0.99).into())
        })
        .await?;

        self.rounds(("p99 beside another sandbox's download", "µs", 1.0), 1500, async |contender, millis| {
            let visitor = arena.pinned("web", Protocol::Http, contender).await?;
            // On the same worker, and so on the same connection to it.
            let shares = async |id| anyhow::Ok(arena.execution(arena.site(id)).await?.worker);
            let id = if shares("echo-0").await? == shares("web").await? { "echo-0" } else { "echo-1" };
            let bulk = arena.pinned(id, Protocol::Http, contender).await?;
            let download = async move { Line::open(&bulk).await?.download(&bulk, 1 << 20).await.map(drop) };
            let times = crate::beside(download, load::paced(&visitor, 1000.0, Duration::from_millis(millis))).await?;
            Ok(quantile(&times, 0.99).into())
        })
        .await
    }

    async fn idle_memory(&mut self) -> Result<()> {
        let (arena, work, mut samples) = (self.arena, "memory for an idle WebSocket, at 8,000", Vec::new());
        for contender in arena.contenders.iter().filter(|_| self.selection.has(work)) {
            let private =
                || arena.hops(contender).iter().map(|(_, pid)| cost(*pid).private as f64 / 1024.0).sum::<f64>();
            let (before, mut open) = (private(), Vec::new());
            for id in ["echo-0", "echo-1"] {
                open.extend(
                    load::websockets(&arena.pinned(id, Protocol::Websocket, contender).await?, "/echo", 4000).await?,
                );
            }
            samples.push(vec![((private() - before) / open.len() as f64).into()]);
        }
        if !samples.is_empty() {
            self.add(work, "KiB", 2.0, samples);
        }
        Ok(())
    }

    /// Hatchway is given tokens, for a whole minute in which each is renewed. The peers are given as many capabilities,
    /// before that and after it, and renew none.
    async fn spread(&mut self) -> Result<()> {
        let (arena, work) = (self.arena, "200 sandboxes and 10,000 tokens, with renewals");
        if !self.selection.has(work) {
            return Ok(());
        }
        let mut sites = Vec::new();
        for site in arena.many() {
            arena.create(site).await?;
            sites.push((
                site,
                arena.visitor(site, ""),
                arena.execution(site).await?,
                arena.tokens(site, TOKENS_EACH).await?,
            ));
        }
        let mut samples = vec![Vec::new(); arena.contenders.len()];
        for at in (1..samples.len()).chain(0..samples.len()) {
            let requests = (0..TOKENS_EACH).flat_map(|number| {
                sites.iter().map(move |(site, visitor, execution, tokens)| match at {
                    0 => load::small(&visitor.holding(&tokens[number])),
                    _ => {
                        load::small(&visitor.holding(&arena.capability(site, execution, Protocol::Http, number as u64)))
                    }
                })
            });
            let (requests, contender): (Vec<_>, _) = (requests.collect(), &arena.contenders[at]);
            let visitor = sites[0].1.through(contender.address);
            load::flat_out(&visitor, &requests, |done| done >= requests.len()).await?;
            let until = Instant::now() + Duration::from_secs(if at == 0 { self.selection.spread_seconds } else { 3 });
            samples[at]
                .push(arena.cpu(contender, load::flat_out(&visitor, &requests, |_| Instant::now() > until)).await?);
        }
        self.add(work, CPU, 2.0, samples);
        Ok(())
    }
}
