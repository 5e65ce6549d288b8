//! Processes and files: who may, what is kept and what is dropped, and the commands over them.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Stdio;

use futures_util::{StreamExt, stream};
use hatchway_api::guest::Operation;
use hatchway_api::guest::process::{Output, Program, Selected, Selector, Start};
use hatchway_api::guest::rpc;
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_client::exec::{Running, Said};
use hatchway_policy::purpose::CONTROL_PORT;
use hatchway_policy::{Access, Protocol};
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{self, Signal, Started, cost, signal};
use hatchway_testkit::web::{Reply, Visitor, full, streamed};
use hatchway_testkit::{App, Up, found, until};
use http::Version;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::up;

pub fn shell(script: &str) -> Start {
    Start {
        process: Program { cmd: "sh".into(), args: vec!["-c".into(), script.into()], ..Program::default() },
        ..Start::default()
    }
}

pub fn inside(up: &Up, app: &App, name: &str) -> PathBuf {
    up.path(&format!("up/sandboxes/{}/{name}", app.id))
}

async fn call(visitor: &Visitor, operation: Operation, message: Value) -> Reply {
    let ((method, path), mut connection) = (operation.route(), visitor.connect(Version::HTTP_2).await);
    connection.exchange(connection.request(method.as_str(), path), full(message.to_string())).await.unwrap()
}

async fn finish(running: &mut Running<'_>) -> (Vec<u8>, i32) {
    let mut output = Vec::new();
    loop {
        match running.next().await.unwrap() {
            Said::Output(Output::Stdout(bytes)) => output.extend(bytes.0),
            Said::Output(_) => {}
            Said::End(end) => return (output, end.shell_status()),
        }
    }
}

#[tokio::test]
async fn the_proxy_itself_refuses_each_operation_to_a_credential_without_its_access() {
    let up = up().await;
    let app = up.app("guarded").await;
    let control = app.visitor.to_port(CONTROL_PORT);
    let token = async |new| up.operator.create_token(&app.id, &new).await.unwrap().token.expose().to_owned();
    let link = token(NewToken::for_link(app.port, None)).await;
    let mut holders = vec![(app.pinned(Protocol::Http).await.credential, None), (link.clone(), None)];
    for &access in Access::ALL {
        holders.push((token(NewToken { access: Some(vec![access]), ..NewToken::default() }).await, Some(access)));
        let pinned = up.operator.capability(&app.id, hatchway_policy::Purpose::Control { access }).await.unwrap();
        holders.push((pinned.capability.expose().into(), Some(access)));
    }
    let tunnels = async || up.metric("worker-1", "hatchway_admissions_total", &["\"manager\""]).await;
    for (credential, access) in &holders {
        for &operation in Operation::ALL.iter().filter(|operation| Some(operation.access()) != *access) {
            let refused = call(&control.holding(credential), operation, json!({})).await;
            assert_eq!(refused.outcome(), (403, "forbidden"), "{operation:?} with {access:?}");
        }
    }
    for path in ["/", "/files/", "//files", "/%66iles", "/process.Process/Start", "/health/../terminal"] {
        assert_eq!(control.get(path).await.outcome(), (403, "forbidden"), "{path}");
    }
    // Even a token that may do everything is no good in a cookie or in a link.
    let (mut browser, all) = (control.holding("").connect(Version::HTTP_2).await, &app.visitor.credential);
    let request = browser
        .request("GET", &format!("/health?hatchway_token={all}"))
        .header("cookie", format!("__Host-hatchway={all}"));
    assert_eq!(browser.exchange(request, full("")).await.unwrap().outcome(), (401, "unauthorized"));
    assert_eq!(tunnels().await, 0.0, "no worker was asked");

    for (credential, _) in holders.iter().filter(|(_, access)| *access == Some(Access::Read)) {
        assert_eq!(call(&control.holding(credential), Operation::Stat, json!({ "path": "." })).await.status, 200);
    }
    app.act(Action::Move).await;
    let stale = call(&control.holding(&holders[5].0), Operation::Stat, json!({})).await;
    assert_eq!(stale.outcome(), (412, "stale_execution"), "a 409 would be a fact about the file");
}

#[tokio::test]
async fn api_under_the_domain_leads_to_the_e2b_routes_and_to_nothing_else_of_controls() {
    let up = up().await;
    let app = up.app("listed").await;
    let mut visitor = app.visitor.clone();
    visitor.host = format!("api.{}", up.running.domain);
    let (key, mut connection) = (up.variables().await["E2B_API_KEY"].clone(), visitor.connect(Version::HTTP_2).await);
    let mut ask = async |method, path: &str, key: &str| {
        let request =
            connection.request(method, path).header("x-api-key", key).header("authorization", format!("Bearer {key}"));
        connection.exchange(request.header("idempotency-key", "once"), full("")).await.unwrap()
    };
    for path in
        ["/v1/keys", "/../v1/keys", "/%2e%2e/v1/keys", "/../internal/1/welcome", "/.well-known/jwks.json", "//v1/keys"]
    {
        assert_eq!(ask("GET", path, &key).await.status, 501, "{path}");
    }
    let tenant = up.say(&["api-key", "create", "--role", "tenant", "--tenant", "other"]).await;
    assert_eq!(ask("GET", "/v2/sandboxes", &key).await.json().as_array().unwrap().len(), 2);
    assert_eq!(ask("GET", "/v2/sandboxes", tenant.trim()).await.json(), json!([]));
    for (method, call) in [("GET", ""), ("DELETE", ""), ("POST", "/connect"), ("POST", "/timeout"), ("POST", "/pause")]
    {
        assert_eq!(ask(method, &format!("/sandboxes/listed{call}"), tenant.trim()).await.status, 404);
        assert_eq!(ask(method, &format!("/sandboxes/listed{call}"), "").await.status, 401);
    }
    let [first, repeat] =
        [ask("POST", "/v2/sandboxes", &key).await.json(), ask("POST", "/v2/sandboxes", &key).await.json()];
    assert!(first == repeat && first["envdAccessToken"].is_string(), "{first} {repeat}");
    ask("POST", "/sandboxes/listed/connect", &key).await;
    assert_eq!(app.show().await.expires, None, "connecting gives no end to a sandbox that has none");
}

#[tokio::test]
async fn a_reader_that_stops_blocks_nobody_and_is_told_and_one_that_keeps_up_loses_nothing() {
    let up = up().await;
    let app = up.app("followed").await;
    let sandbox = app.sandbox(&up);
    let mut steady = sandbox.start(&shell("read go; seq 5000000"), "").await.unwrap();
    let mut stopped = app.visitor.to_port(CONTROL_PORT).connect(Version::HTTP_11).await;
    let request = stopped.request("POST", Operation::Connect.route().1).header("content-type", rpc::STREAMING);
    let selected = rpc::envelope(&Selected { process: Selector::Pid(steady.pid) });
    let stopped = stopped.send(request, full(selected)).await.unwrap().into_body();

    sandbox.feed(steady.pid, &b"\n"[..]).await.unwrap();
    let ((output, status), _) = tokio::join!(finish(&mut steady), app.act(Action::Move));
    assert!(
        status == 0 && output == (1..=5_000_000).map(|number| format!("{number}\n")).collect::<String>().as_bytes()
    );
    let told = stopped.collect().await.unwrap().to_bytes();
    assert!(String::from_utf8_lossy(&told[told.len() - 200..]).contains("data_loss"));

    let _alone = sandbox.start(&shell("head -c 100000000 /dev/zero; touch done"), "").await.unwrap();
    until("it has gone on without its reader", async || inside(&up, &app, "done").exists()).await;
    let guest = up.processes().into_iter().find(|it| it.role == "guest" && it.name == "followed").unwrap();
    assert!(cost(guest.pid).private < 48 << 20);
}

#[tokio::test]
async fn a_signal_and_a_timeout_end_the_whole_process_group() {
    let up = up().await;
    let app = up.app("killed").await;
    let (sandbox, script) = (app.sandbox(&up), shell("sleep 999 & sleep 999"));
    let family = async |pid: u32| {
        found("both sleep", async || Some(process::family(pid as i32)).filter(|all| all.len() == 3)).await
    };
    let mut running = sandbox.start(&script, "").await.unwrap();
    let mut doomed = family(running.pid).await;
    sandbox.signal(running.pid, 9).await.unwrap();
    assert_eq!(finish(&mut running).await.1, 137);

    let mut connection = app.visitor.to_port(CONTROL_PORT).connect(Version::HTTP_11).await;
    let request = connection.request("POST", Operation::Start.route().1).header("connect-timeout-ms", 3000);
    let mut body = connection.send(request, full(rpc::envelope(&script))).await.unwrap().into_body();
    let started: Value =
        serde_json::from_slice(&body.frame().await.unwrap().unwrap().into_data().unwrap()[5..]).unwrap();
    drop((body, connection));
    doomed.extend(family(started["event"]["start"]["pid"].as_u64().unwrap() as u32).await);
    until("all have ended", async || !doomed.iter().copied().any(process::is_alive)).await;
}

#[tokio::test]
async fn exec_behaves_as_ssh_does() {
    let up = up().await;
    let app = up.app("run").await;
    let bytes: Vec<u8> = Pattern::pieces(20_000_000).flatten().collect();
    let exec = |words: &[&str]| {
        let mut command = up.command(&[&["exec", "run", "-e", "GIVEN=a=b", "--"], words].concat());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut cat = exec(&["sh", "-c", r#"cat; printf '%s' "$1 $GIVEN" >&2; exit 3"#, "sh", "-$(not run) é"]);
    let (mut input, sent) = (cat.stdin.take().unwrap(), bytes.clone());
    std::thread::spawn(move || input.write_all(&sent));
    // For longer than any other reader is waited for.
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    app.act(Action::Move).await;
    let said = cat.wait_with_output().unwrap();
    assert_eq!(
        (said.status.code(), &said.stderr[..], said.stdout == bytes),
        (Some(3), "-$(not run) é a=b".as_bytes(), true)
    );

    let mut trapped = exec(&["sh", "-c", "trap 'exit 9' INT; touch ready; while :; do sleep 0.05; done"]);
    until("it is ready", async || inside(&up, &app, "ready").exists()).await;
    signal(trapped.id() as i32, Signal::SIGINT);
    assert_eq!(trapped.wait().unwrap().code(), Some(9));

    let mut endless = exec(&["yes"]);
    drop(endless.stdout.take());
    assert_eq!(endless.wait().unwrap().code(), Some(141));
    let listing = async || call(&app.visitor.to_port(CONTROL_PORT), Operation::ListProcesses, json!({})).await.json();
    until("nothing is left running", async || listing().await["processes"] == json!([])).await;

    let missing = exec(&["no-such-program"]).wait_with_output().unwrap();
    assert!(
        missing.status.code() == Some(255) && String::from_utf8(missing.stderr).unwrap().contains("no-such-program")
    );
    assert_eq!(up.operator.tokens(&app.id).await.unwrap().len(), 1, "each command has revoked its own");
}

#[tokio::test]
async fn cp_copies_a_tree_there_and_back_whatever_its_names() {
    let up = up().await;
    let app = up.app("copied").await;
    let tree = up.path("-tree é");
    std::fs::create_dir_all(tree.join("empty dir/🙂")).unwrap();
    let large: Vec<u8> = Pattern::pieces(3_000_001).flatten().collect();
    for (name, bytes) in
        [(&b"-n a\nme"[..], &large[..]), (b"not utf-8 \xff", b"\0\xff"), (b"empty", b""), (&[b'x'; 255], b"long")]
    {
        std::fs::write(tree.join(std::ffi::OsStr::from_bytes(name)), bytes).unwrap();
    }
    std::fs::set_permissions(tree.join("empty"), PermissionsExt::from_mode(0o750)).unwrap();
    symlink("../outside", tree.join("link")).unwrap();
    let cp = async |words: &[&str]| {
        let said = up.command(&[&["cp", "--"], words].concat()).current_dir(up.path("")).output().unwrap();
        if said.status.success() { Ok(()) } else { Err(String::from_utf8(said.stderr).unwrap()) }
    };
    for _ in 0..2 {
        cp(&["-tree é", "copied:"]).await.unwrap();
    }
    cp(&["copied:-tree é", "back"]).await.unwrap();
    assert!(
        process::command("diff")
            .args(["-r", "--no-dereference"])
            .args([&tree, &up.path("back")])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(up.path("back/empty").metadata().unwrap().permissions().mode() & 0o777, 0o750);
    cp(&["back/empty", "back/empty dir/.", "copied:"]).await.unwrap();
    assert!(inside(&up, &app, "empty").is_file() && inside(&up, &app, "🙂").is_dir());

    nix::unistd::mkfifo(&inside(&up, &app, "-tree é/fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (words, cause) in [
        (&["copied:absent", "."][..], "absent: No such file"),
        (&["absent", "copied:"], "absent: No such file"),
        (&["back/empty", "back/empty", "copied:absent"], "absent/"),
        (&["back", "copied:empty"], "not a directory"),
        (&["back", "other"], "ID:PATH"),
        (&["copied:-tree é", "partly"], "fifo: not a regular file; all else was copied"),
    ] {
        let error = cp(words).await.unwrap_err();
        assert!(error.contains(cause), "{words:?}: {error}");
    }
    assert_eq!(std::fs::read(up.path("partly/-n a\nme")).unwrap(), large);
}

#[tokio::test]
async fn an_upload_that_fails_leaves_the_old_file_and_one_that_succeeds_keeps_its_mode() {
    let up = up().await;
    let app = up.app("whole").await;
    let (file, names) = (inside(&up, &app, "file"), || std::fs::read_dir(inside(&up, &app, "")).unwrap().count());
    std::fs::write(&file, "old").unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o770)).unwrap();
    let control = app.visitor.to_port(CONTROL_PORT);
    for version in hatchway_testkit::web::BOTH {
        let mut connection = control.connect(version).await;
        let endless = streamed(stream::iter(Pattern::pieces(1_000_000)).chain(stream::pending()));
        tokio::select! {
            answer = connection.exchange(connection.request("POST", "/files?path=file"), endless) => panic!("{answer:?}"),
            () = until("it is being written", async || names() == 2) => {}
        }
        if version == Version::HTTP_2 {
            up.end_part("worker-1", Signal::SIGKILL).await;
        }
        drop(connection);
        until("the partial file has gone", async || names() == 1).await;
    }
    let mut connection = control.connect(Version::HTTP_2).await;
    let request = connection.request("POST", "/files?path=file").header("content-encoding", "gzip");
    assert_eq!(connection.exchange(request, full("not gzip at all")).await.unwrap().status, 400);
    assert_eq!(control.get("/files?path=file").await.text(), "old");
    assert_eq!(control.post("/files?path=file").await.status, 200);
    assert_eq!(
        (std::fs::read(&file).unwrap(), file.metadata().unwrap().permissions().mode() & 0o777),
        (b"body".into(), 0o770)
    );
    assert_eq!(call(&control, Operation::Remove, json!({})).await.status, 400, "no path is not the whole directory");
}

#[tokio::test]
async fn a_listing_is_replayed_when_its_answer_is_lost_and_a_change_is_not() {
    let up = up().await;
    let app = up.app("replayed").await;
    let control = app.visitor.to_port(CONTROL_PORT);
    for (operation, outcome) in [(Operation::ListDir, (200, "")), (Operation::MakeDir, (502, "outcome_unknown"))] {
        // Leaves a tunnel in this connection's pool, so that the next call is sent at once.
        let mut connection = control.connect(Version::HTTP_2).await;
        let mut ask = async || {
            connection.exchange(connection.request("POST", operation.route().1), full(r#"{"path": "."}"#)).await
        };
        ask().await.unwrap();
        let worker = app.show().await.worker.unwrap();
        let (pid, sent) =
            (up.part(worker.as_str()).pid, async || up.metric("proxy", "hatchway_admissions_total", &["admit"]).await);
        signal(pid, Signal::SIGSTOP);
        let before = sent().await;
        let crash = async {
            until("it is sent", async || sent().await > before).await;
            up.end_part(worker.as_str(), Signal::SIGKILL).await;
        };
        assert_eq!(tokio::join!(ask(), crash).0.unwrap().outcome(), outcome);
    }
}

#[tokio::test]
async fn a_hundred_thousand_entries_are_listed_and_a_watch_that_they_overflow_says_so() {
    let up = up().await;
    let app = up.app("many").await;
    let control = app.visitor.to_port(CONTROL_PORT);
    let watcher = call(&control, Operation::CreateWatcher, json!({ "path": "." })).await.json();
    let mut watch = Started::spawn(&mut up.command(&["watch", "many", ".", "--json"]), &up.path("watch.log"));
    let guest = up.processes().into_iter().find(|it| it.role == "guest" && it.name == "many").unwrap();
    let watches = || {
        std::fs::read_dir(format!("/proc/{}/fdinfo", guest.pid))
            .unwrap()
            .flat_map(|it| std::fs::read_to_string(it?.path()))
    };
    until("both watch", async || watches().filter(|info| info.contains("inotify wd")).count() == 4).await;
    signal(guest.pid, Signal::SIGSTOP);
    let queued: usize =
        std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    let count = 100_000.max(queued + 1);
    let file = std::fs::File::create(inside(&up, &app, "0")).unwrap();
    // Links, which are quick to make. A file can have only so many.
    for number in 1..count {
        match number % 50_000 {
            0 => drop(std::fs::File::create(inside(&up, &app, &number.to_string())).unwrap()),
            above => std::fs::hard_link(
                inside(&up, &app, &(number - above).to_string()),
                inside(&up, &app, &number.to_string()),
            )
            .unwrap(),
        }
    }
    drop(file);
    signal(guest.pid, Signal::SIGCONT);
    assert!(watch.line(|line| line == r#"{"type":"rescan"}"#).await.is_some());
    until("the poller is told", async || {
        call(&control, Operation::GetWatcherEvents, watcher.clone()).await.text().contains("data_loss")
    })
    .await;
    assert_eq!(
        call(&control, Operation::ListDir, json!({ "path": "." })).await.json()["entries"].as_array().unwrap().len(),
        count
    );
}
