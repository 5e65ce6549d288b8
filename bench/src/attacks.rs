//! A well-behaved client's latency, while another address attacks another sandbox as fast as it is refused.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hatchway_testkit::Programs;
use hatchway_testkit::hostile::Attack;
use hatchway_testkit::web::Visitor;
use tokio::net::TcpSocket;

use crate::arena::Arena;
use crate::report::{figure, table};
use crate::{beside, load, median_of, quantile};

const ATTACKERS: usize = 8;
const DRIPPERS: usize = 200;
/// More than the proxy keeps, under a limit of 20,000 descriptors.
const SILENT: usize = 19_000;

pub async fn run(programs: Programs) -> Result<String> {
    let arena = Arena::start(programs, &[]).await?;
    let [web, attacked] = ["web", "echo-0"].map(|id| arena.site(id));
    let good = arena.visitor(web, &arena.tokens(web, 1).await?[0]);
    let hostile = arena.visitor(attacked, &arena.tokens(attacked, 1).await?[0]);
    let p99 = async || {
        median_of(3, async || Ok(quantile(&load::paced(&good, 2000.0, Duration::from_secs(1)).await?, 0.99))).await
    };
    let mut rows = Vec::new();
    for (number, attack) in (2..).zip(Attack::ALL.map(Some).into_iter().chain([None])) {
        let (quiet, hostile) = (p99().await?, Visitor { source: [127, 0, 0, number].into(), ..hostile.clone() });
        let attacking = async move {
            // It stands for another machine, and so gives way to the good client and the app, whose core it shares.
            let thread = nix::unistd::gettid().to_string();
            ensure!(
                std::process::Command::new("chrt").args(["--idle", "--pid", "0", &thread]).status()?.success(),
                "chrt failed"
            );
            let Some(attack) = attack else { return crowd(&hostile).await };
            let count =
                if matches!(attack, Attack::DrippedHeads | Attack::DrippedBodies) { DRIPPERS } else { ATTACKERS };
            let again_and_again = async |_| loop {
                attack.make(&hostile).await?;
            };
            try_join_all((0..count).map(again_and_again)).await.map(|_: Vec<()>| ())
        };
        let attacked = beside(attacking, async {
            // Until its allowance is spent.
            tokio::time::sleep(Duration::from_secs(3)).await;
            p99().await
        });
        let (attacked, name) = (attacked.await?, attack.map_or("more connections than descriptors", Attack::name));
        rows.push([name.into(), figure(quiet), figure(attacked), format!("{:.1}", attacked / quiet)]);
    }
    Ok(table(&["attack", "p99 before, µs", "p99 during, µs", "ratio"], rows))
}

async fn crowd(hostile: &Visitor) -> Result<()> {
    let mut silent = VecDeque::new();
    loop {
        let socket = TcpSocket::new_v4()?;
        // From many addresses, so that the ports do not run out.
        socket.bind(([127, 1, 0, 1 + (hatchway_api::secret::random::<1>()[0] & 63)], 0).into())?;
        socket.set_zero_linger()?;
        silent.push_back(socket.connect(hostile.proxy).await?);
        if silent.len() > SILENT {
            silent.pop_front();
        }
    }
}
