//! `hatchway`, as a person runs it.

use std::process::Command;

use hatchway_policy::Protocol;
use hatchway_testkit::process::{self, Signal, Started, family, is_alive};
use hatchway_testkit::{Up, free_port, until};
use tempfile::TempDir;

use crate::{programs, up};

fn hatchway(dir: &TempDir, arguments: &[&str]) -> Command {
    let mut command = process::command(programs().hatchway);
    command.args(arguments).env("HATCHWAY_DIR", dir.path().join("up")).current_dir(dir);
    command
}

/// The one line that it fails with.
fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty() && text.lines().count() == 1, "{command:?}: {text}");
    text
}

#[test]
fn a_mistake_gets_one_clear_line() {
    let dir = TempDir::new().unwrap();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    std::fs::write(dir.path().join("typo.toml"), "\u{feff}# saved on Windows\r\nlisen = '127.0.0.1:0'\r\n").unwrap();
    std::fs::write(dir.path().join("broken.toml"), "hold = '1s'\nlisten = 127.0.0.1:0\n").unwrap();
    for (arguments, expected) in [
        (&["up", "--https", &taken][..], &[&taken, "already in use", "--https"][..]),
        (&["up", "--https", "127.0.0.1:0", "--http", &taken], &["already in use", "--http"]),
        (&["up", "--", "no-such-command"], &["no-such-command", "spelling"]),
        (&["up", "--prot", "80"], &["--prot", "--port"]),
        (&["up", "--port", "http"], &["--port", "1 to 65535"]),
        (&["sandbox", "show", "No.Dots"], &["No.Dots", "sandbox id"]),
        (&["token", "create", "demo", "--ttl", "60"], &["--ttl", "unit"]),
        (&["sandbox", "list"], &["no `hatchway up` is running", "HATCHWAY_URL"]),
        (&["netgtw", "--name", "w"], &["--control", "--state-dir"]),
        (&["control", "--config", "typo.toml"], &["typo.toml", "`lisen` is not a setting"]),
        (&["control", "--config", "broken.toml"], &["broken.toml", "line 2"]),
    ] {
        let line = failure(&mut hatchway(&dir, arguments));
        assert!(expected.iter().all(|part| line.contains(part)), "{arguments:?}: {line}");
    }
    assert!(
        failure(hatchway(&dir, &["control", "--state-dir", "c"]).env("HATCHWAY_LISEN", "x")).contains("HATCHWAY_LISEN")
    );
    let free = ["up", "--https", "127.0.0.1:0", "--http", "127.0.0.1:0", "--port", "1", "--", "false"];
    let exited = hatchway(&dir, &free).output().unwrap();
    assert!(
        !exited.status.success()
            && String::from_utf8_lossy(&exited.stderr).contains("false has ended (exit status: 1)")
    );
}

#[test]
fn every_command_has_help_with_an_example() {
    let dir = TempDir::new().unwrap();
    let mut commands = vec![Vec::<String>::new()];
    let mut seen = 0;
    while let Some(command) = commands.pop() {
        let help =
            String::from_utf8(hatchway(&dir, &[]).args(&command).arg("--help").output().unwrap().stdout).unwrap();
        assert!(help.contains("Example"), "{command:?}");
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next());
        commands.extend(names.filter(|name| *name != "help").map(|name| [&command[..], &[name.into()]].concat()));
        seen += 1;
    }
    assert!(seen > 40, "{seen}");
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let dir = TempDir::new().unwrap();
    let [in_file, in_variable, in_flag] = [(); 3].map(|()| format!("127.0.0.1:{}", free_port()));
    let file = format!(
        "state_dir = 'control'\r\nhost-name = ['a.test', 'B.test']\r\nlisten = '{in_file}'\r\nmax-body = 9999\r\n"
    );
    std::fs::write(dir.path().join("control.toml"), file).unwrap();
    let mut command = hatchway(&dir, &["control", "--config", "control.toml"]);
    let mut listens_on = async |change: &dyn Fn(&mut Command)| {
        change(&mut command);
        Started::ready::<serde_json::Value>(&mut command, &dir.path().join("log")).await.1["listen"].clone()
    };
    assert_eq!(listens_on(&|_| ()).await, in_file);
    assert_eq!(listens_on(&|command| _ = command.env("HATCHWAY_LISTEN", &in_variable)).await, in_variable);
    assert_eq!(listens_on(&|command| _ = command.args(["--listen", &in_flag])).await, in_flag);
}

#[tokio::test]
async fn ctrl_c_leaves_no_process_even_of_a_paused_sandbox_or_a_daemon() {
    let mut up = up().await;
    for id in ["awake", "paused"] {
        up.say(&[
            "sandbox",
            "create",
            id,
            "--",
            "sh",
            "-c",
            "(setsid sleep 999 &); trap '' TERM; sleep 999 & sleep 999",
        ])
        .await;
    }
    up.say(&["sandbox", "pause", "paused"]).await;
    let all = family(up.process.pid());
    let named = |name: &str| {
        all.iter()
            .filter_map(|pid| procfs::process::Process::new(*pid).ok()?.stat().ok())
            .filter(|it| it.comm == name)
            .collect::<Vec<_>>()
    };
    let states: String = named("sleep").iter().map(|stat| stat.state).collect();
    assert_eq!((states.matches('T').count(), states.len()), (3, 6), "{states}");
    assert!(up.process.interrupt());
    assert_eq!(all.into_iter().filter(|pid| is_alive(*pid)).collect::<Vec<_>>(), [0; 0]);
}

#[tokio::test]
async fn killing_up_outright_stops_its_parts_too() {
    let up = up().await;
    let all = family(up.process.pid());
    process::signal(up.process.pid(), Signal::SIGKILL);
    until("all have gone", async || !all.iter().any(|pid| is_alive(*pid))).await;
}

#[tokio::test]
async fn state_survives_in_the_directory_and_a_part_that_dies_comes_back_at_its_address() {
    let up = up().await;
    let app = up.app("lasting").await;
    assert!(
        failure(&mut up.command(&["up", "--https", "127.0.0.1:0", "--http", "127.0.0.1:0"]))
            .contains("another process is using")
    );
    for part in ["control", "proxy", "worker-1"] {
        let metrics = up.part(part).metrics;
        up.end_part(part, Signal::SIGKILL).await;
        assert_eq!(up.part(part).metrics, metrics);
        until("it serves again", async || app.visitor.get("/").await.status == 200).await;
    }

    let up = up.again(&[], async |_| ()).await;
    let visitor = app.visitor.through(up.running.https);
    assert_eq!(visitor.get("/").await.outcome(), (503, "unavailable"));
    assert_eq!(up.json(&["sandbox", "show", "lasting"]).await["state"], "stopped");
    assert_eq!(up.say(&["sandbox", "resume", "lasting"]).await, "lasting is running: generation 2, on worker-1\n");
    assert_eq!(visitor.get("/").await.text(), "lasting");
}

#[tokio::test]
async fn on_a_shared_network_only_listed_ports_are_open_and_none_twice() {
    let up = Up::start(programs(), &["--network", "host"], &[]).await;
    let app = up.app("listed").await;
    assert!(std::fs::read_to_string(up.path("up.log")).unwrap().contains("share this machine's network"));
    assert!(
        failure(&mut up.command(&["sandbox", "create", "--port", &app.port.to_string()]))
            .contains("another lists port")
    );
    up.say(&["sandbox", "create", "unlisted"]).await;
    let unlisted = up.reach("unlisted", [app.port, 0], Default::default()).await;
    assert_eq!(unlisted.visitor.get("/").await.outcome(), (403, "forbidden"));
    assert_eq!(app.visitor.get("/").await.text(), "listed");
}

#[tokio::test]
async fn a_sandbox_that_cannot_start_is_not_left_behind() {
    let up = up().await;
    assert!(
        failure(&mut up.command(&["sandbox", "create", "bad", "--", "no-such-command"])).contains("no-such-command")
    );
    assert!(
        failure(&mut up.command(&["sandbox", "move", "demo", "--worker", "nowhere"])).contains("no worker nowhere")
    );
    let list = up.say(&["sandbox", "list"]).await;
    assert!(list.lines().count() == 2 && list.contains("running"), "{list}");
}

#[tokio::test]
async fn explain_names_the_check_that_fails_and_the_field_that_differs() {
    let up = up().await;
    let app = up.app("explained").await;
    let port = app.port.to_string();
    let explain = |credential: &str, port: &str| {
        std::fs::write(up.path("credential"), format!("{credential}\r\n")).unwrap();
        let mut command = up.command(&["explain", "explained", "--port", port]);
        let output = command.stdin(std::fs::File::open(up.path("credential")).unwrap()).output().unwrap();
        String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let capability = up.say(&["capability", "explained", "--port", &port]).await;
    assert_eq!(app.visitor.holding(capability.trim()).get("/").await.generation(), 1);
    assert!(explain(&capability, &port).ends_with("is admitted."));
    assert!(explain(&capability, "9").contains("purpose deny port"));
    assert!(explain(&app.pinned(Protocol::Tcp).await.credential, &port).contains("purpose deny protocol"));
    assert!(explain(&app.visitor.credential, "9").contains("profile deny profile"));
    up.say(&["sandbox", "move", "explained"]).await;
    let stale = explain(&capability, &port);
    assert!(
        stale.contains("execution refresh_route generation") && stale.contains("current is generation 2"),
        "{stale}"
    );
    assert!(explain(&app.visitor.credential, &port).ends_with("is admitted."));
}
