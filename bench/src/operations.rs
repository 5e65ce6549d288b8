//! Commands, keystrokes and copies, beside OpenSSH on loopback with a shared connection and its fastest cipher.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::process::{Program, Start};
use hatchway_client::exec::Said;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{Started, cost};
use hatchway_testkit::ssh::Ssh;
use hatchway_testkit::{Programs, Up, free_port, until};
use tokio_tungstenite::tungstenite::Message;

use crate::quantile;

const COMMANDS: usize = 300;
const KEYSTROKES: usize = 2000;
const COPIES: usize = 5;
const HOST: &str = "127.0.0.1";

pub async fn run(programs: Programs) -> Result<()> {
    let up = Up::start(programs, &[], &[]).await;
    let (app, ssh, port) = (up.app("measured").await, Ssh::new(up.path("ssh")), free_port());
    let server = ssh.server(port);
    let _server = Started::spawn(Command::new(&server[0]).args(&server[1..]), &up.path("sshd.log"));
    until("sshd listens", async || std::net::TcpStream::connect((HOST, port)).is_ok()).await;
    let peer = |program, words: &[&str]| {
        let mut command = ssh.client(program);
        command.arg(format!("-oControlPath={}", up.path("shared").display())).arg(format!("-oPort={port}"));
        command.arg("-oCiphers=aes128-gcm@openssh.com").args(words).current_dir(up.path(""));
        command
    };
    let _shared = Started::spawn(&mut peer("ssh", &["-MN", HOST]), &up.path("ssh.log"));
    until("the connection is shared", async || up.path("shared").exists()).await;
    println!("{:<46} {:>24} {:>24} {:>7}", "ms: median (least to greatest)", "Hatchway", "OpenSSH", "ratio");

    let (sandbox, [mut warm, mut cold, mut theirs]) = (app.sandbox(&up), [const { Vec::new() }; 3]);
    let start = Start { process: Program { cmd: "true".into(), ..Program::default() }, ..Start::default() };
    for _ in 0..COMMANDS {
        let started = Instant::now();
        ensure!(matches!(sandbox.start(&start, "").await?.next().await?, Said::End(end) if end.shell_status() == 0));
        warm.push(millis(started));
        theirs.push(time(&mut peer("ssh", &[HOST, "true"]))?);
        cold.push(time(&mut up.command(&["exec", "measured", "--", "true"]))?);
    }
    row("`true`, through a warm client", &warm, &theirs);
    row("`true`, with a new `hatchway exec` each time", &cold, &theirs);

    let mut socket = sandbox.socket(Operation::Terminal).await?;
    socket.send(r#"{"type": "start", "cmd": "cat"}"#.into()).await?;
    socket.next().await;
    let mut session =
        peer("ssh", &["-tt", HOST, "stty sane; echo; cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut keys, mut screen) = session.stdin.take().zip(session.stdout.take()).context("no pipes")?;
    screen.read_exact(&mut [0; 2])?;
    let [mut ours, mut theirs] = [const { Vec::new() }; 2];
    for _ in 0..KEYSTROKES {
        let started = Instant::now();
        socket.send(Message::binary("x")).await?;
        ensure!(socket.next().await.transpose()? == Some(Message::binary("x")));
        ours.push(millis(started));
        let started = Instant::now();
        keys.write_all(b"x").and_then(|()| screen.read_exact(&mut [0]))?;
        theirs.push(millis(started));
    }
    session.kill().and_then(|()| session.wait())?;
    row("a keystroke's echo", &ours, &theirs);

    write(&up.path("large"), 1 << 30)?;
    for number in 0..10_000 {
        std::fs::create_dir_all(up.path(&format!("small/{}", number / 100)))?;
        write(&up.path(&format!("small/{}/{number}", number / 100)), number * 37 % 8192)?;
    }
    let copy = up.path("copy");
    for (what, source) in [("1 GiB", up.path("large")), ("10,000 small files", up.path("small"))] {
        for is_upload in [true, false] {
            let ends = |host: &str| {
                let hosts =
                    if is_upload { [String::new(), format!("{host}:")] } else { [format!("{host}:"), String::new()] };
                [format!("{}{}", hosts[0], source.display()), format!("{}{}", hosts[1], copy.display())]
            };
            let mut times = [const { Vec::new() }; 3];
            for _ in 0..COPIES {
                // scp has two protocols, and the faster counts.
                let contenders =
                    [(up.command(&["cp"]), "measured"), (peer("scp", &["-r"]), HOST), (peer("scp", &["-rO"]), HOST)];
                for ((mut command, host), times) in contenders.into_iter().zip(&mut times) {
                    times.push(time(command.args(ends(host)))?);
                    time(Command::new("diff").arg("-r").args([&source, &copy]))?;
                    time(Command::new("rm").arg("-r").arg(&copy))?;
                }
            }
            let [ours, sftp, legacy] = times;
            let theirs = if quantile(&sftp, 0.5) < quantile(&legacy, 0.5) { sftp } else { legacy };
            row(&format!("{} {what}", if is_upload { "upload" } else { "download" }), &ours, &theirs);
        }
    }
    let peak = |role: &str| {
        up.processes().iter().filter(|it| it.role == role).map(|it| cost(it.pid).peak_resident >> 20).max()
    };
    let client = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_CHILDREN)?.max_rss() >> 10;
    let [proxy, netgtw, guest] = ["proxy", "netgtw", "guest"].map(|role| peak(role).unwrap_or_default());
    println!("peak resident MiB: the largest client {client}, proxy {proxy}, netgtw {netgtw}, guest {guest}");
    Ok(())
}

fn write(path: &Path, size: u64) -> Result<()> {
    let mut file = std::fs::File::create(path)?;
    Ok(Pattern::pieces(size).try_for_each(|piece| file.write_all(&piece))?)
}

fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn time(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    ensure!(command.stdin(Stdio::null()).status()?.success(), "{command:?} failed");
    Ok(millis(started))
}

fn row(what: &str, ours: &[f64], theirs: &[f64]) {
    let cell = |times| {
        let [median, least, greatest] = [0.5, 0.0, 1.0].map(|share| quantile(times, share));
        let digits = if median < 100.0 { 2 } else { 0 };
        format!("{median:.digits$} ({least:.digits$} to {greatest:.digits$})")
    };
    println!("{what:<46} {:>24} {:>24} {:>7.2}", cell(ours), cell(theirs), quantile(theirs, 0.5) / quantile(ours, 0.5));
}
