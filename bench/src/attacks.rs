//! A well-behaved client's latency, while another address attacks another sandbox as fast as it is refused.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hatchway_testkit::Programs;
use hatchway_testkit::hostile::Attack;
use hatchway_testkit::web::Visitor;
use tokio::net::TcpSocket;
use tokio::sync::oneshot::{self, Sender};

use crate::arena::Arena;
use crate::report::{figure, table};
use crate::{Selection, beside, load, median_of, quantile};

const ATTACKERS: usize = 8;
const DRIPPERS: usize = 200;
/// More than the proxy keeps, under a limit of 20,000 descriptors.
const SILENT: usize = 19_000;

enum Trouble {
    Attack(Attack),
    Crowd { a_second: f64 },
}

pub async fn run(programs: Programs, selection: &Selection) -> Result<String> {
    let arena = Arena::start(programs, &[]).await?;
    let [web, attacked] = ["web", "echo-0"].map(|id| arena.site(id));
    let good = arena.visitor(web, &arena.tokens(web, 1).await?[0]);
    let hostile = arena.visitor(attacked, &arena.tokens(attacked, 1).await?[0]);
    let p99 = async || {
        median_of(3, async || Ok(quantile(&load::paced(&good, 2000.0, Duration::from_secs(1)).await?, 0.99))).await
    };
    let mut rows = Vec::new();
    let crowds = [
        ("more connections than descriptors, 2,000 new a second", Trouble::Crowd { a_second: 2000.0 }),
        ("the same, as fast as they can be made", Trouble::Crowd { a_second: f64::INFINITY }),
    ];
    for (number, (name, trouble)) in
        (2..).zip(Attack::ALL.map(|it| (it.name(), Trouble::Attack(it))).into_iter().chain(crowds))
    {
        if !selection.has(name) {
            continue;
        }
        let (quiet, hostile) = (p99().await?, Visitor { source: [127, 0, 0, number].into(), ..hostile.clone() });
        let (filling, is_under_way) = oneshot::channel();
        let attacking = async move {
            // It stands for another machine, and so gives way to the good client and the app, whose core it shares.
            let thread = nix::unistd::gettid().to_string();
            ensure!(
                std::process::Command::new("chrt").args(["--idle", "--pid", "0", &thread]).status()?.success(),
                "chrt failed"
            );
            let attack = match trouble {
                Trouble::Attack(attack) => attack,
                Trouble::Crowd { a_second } => return crowd(&hostile, a_second, filling).await,
            };
            drop(filling);
            let count =
                if matches!(attack, Attack::DrippedHeads | Attack::DrippedBodies) { DRIPPERS } else { ATTACKERS };
            let again_and_again = async |_| loop {
                attack.make(&hostile).await?;
            };
            try_join_all((0..count).map(again_and_again)).await.map(|_: Vec<()>| ())
        };
        let attacked = beside(attacking, async {
            _ = is_under_way.await;
            // Until its allowance is spent.
            tokio::time::sleep(Duration::from_secs(3)).await;
            p99().await
        });
        let attacked = attacked.await?;
        rows.push([name.into(), figure(quiet), figure(attacked), format!("{:.1}", attacked / quiet)]);
    }
    Ok(table(&["attack", "p99 before, µs", "p99 during, µs", "ratio"], rows))
}

/// Fills the proxy with silent connections, drops `filling`, and then goes on making more.
async fn crowd(hostile: &Visitor, a_second: f64, filling: Sender<()>) -> Result<()> {
    let (mut silent, mut filling) = (VecDeque::new(), Some(filling));
    loop {
        let socket = TcpSocket::new_v4()?;
        // From many addresses, so that the ports do not run out.
        socket.bind(([127, 1, 0, 1 + (hatchway_api::secret::random::<1>()[0] & 63)], 0).into())?;
        socket.set_zero_linger()?;
        silent.push_back(socket.connect(hostile.proxy).await?);
        if silent.len() > SILENT {
            drop((silent.pop_front(), filling.take()));
            std::thread::sleep(Duration::from_secs_f64(1.0 / a_second));
        }
    }
}
