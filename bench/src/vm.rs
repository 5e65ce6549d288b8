//! What the bridge and the guest cost in a real VM: the time to link, idle memory, and throughput.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures_util::stream;
use hatchway_api::sandbox::Action;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::cost;
use hatchway_testkit::vm::{Commons, Vm};
use hatchway_testkit::web::{Connection, full, streamed};
use hatchway_testkit::{Programs, Up, vsock};
use http::Version;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::{quantile, spread};

const LINKS: usize = 50;
const ROUNDS: usize = 5;
const MEBIBYTES: u64 = 128;

pub async fn run(programs: Programs) -> Result<()> {
    let up = Up::start(programs, &[], &[]).await;
    let commons = Commons::new(&up);
    let (app, vm) = (Vm::sandbox(&up, "measured").await, Vm::boot(&up, &commons, "measured").await);

    let local = up.app("local").await;
    let linking = async |in_vm: bool| {
        let (mut times, mut before) = (Vec::new(), 0.0);
        for _ in 0..=LINKS {
            match in_vm {
                true => _ = vm.register(&up, &app, "worker-1").await.unwrap(),
                false => _ = local.act(Action::Move).await,
            }
            let mut spent = 0.0;
            for worker in ["worker-1", "worker-2"] {
                spent += up.metric(worker, "hatchway_stage_duration_seconds_sum", &["verify_bridge"]).await;
            }
            times.push((spent - std::mem::replace(&mut before, spent)) * 1e3);
        }
        spread(&times[1..])
    };
    println!("ms to verify and link, in the VM: {}", linking(true).await);
    println!("ms to verify and link, to a process: {}", linking(false).await);

    let status = app.visitor.get("/file/proc/1/status").await;
    let guest = status.text().lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap_or_default();
    println!("private memory when idle: bridge {} kB, guest {}", cost(vm.bridge.pid()).private / 1024, guest.trim());

    for (what, transfer) in [("download", Transfer::Download), ("upload", Transfer::Upload)] {
        let (mut linked, mut copied) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            linked.push(transfer.rate(app.visitor.connect(Version::HTTP_11).await).await?);
            copied.push(transfer.rate(app.visitor.over(plain_copy(&vm).await?).await).await?);
        }
        let share = 100.0 * quantile(&linked, 0.5) / quantile(&copied, 0.5);
        println!("MiB/s {what}: Hatchway {}, a plain copy {}: {share:.0}%", spread(&linked), spread(&copied));
    }
    Ok(())
}

async fn plain_copy(vm: &Vm) -> Result<UnixStream> {
    let mut socket = hatchway_tunnel::unix::connect(&vm.socket).await?;
    socket.write_all(format!("CONNECT {}\n", vsock::COPY_PORT).as_bytes()).await?;
    while socket.read_u8().await? != b'\n' {}
    Ok(socket)
}

#[derive(Clone, Copy)]
enum Transfer {
    Download,
    Upload,
}

impl Transfer {
    async fn rate(self, mut connection: Connection) -> Result<f64> {
        let (total, started) = (MEBIBYTES << 20, Instant::now());
        let arrived = match self {
            Self::Download => {
                let request = connection.request("GET", &format!("/download/{total}"));
                let (mut body, mut pattern) =
                    (connection.send(request, full("")).await?.into_body(), Pattern::default());
                while let Some(frame) = body.frame().await {
                    pattern.check(&frame?.into_data().unwrap_or_default())?;
                }
                pattern.0
            }
            Self::Upload => {
                let request = connection.request("POST", "/upload").header("content-length", total);
                connection.exchange(request, streamed(stream::iter(Pattern::pieces(total)))).await?.text().parse()?
            }
        };
        ensure!(arrived == total, "the transfer was cut short");
        Ok(MEBIBYTES as f64 / started.elapsed().as_secs_f64())
    }
}
