//! The stock E2B SDKs, and terminals under tmux and in Chromium.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use hatchway_api::sandbox::Action;
use hatchway_testkit::process::{self, Signal, Started};
use hatchway_testkit::{Up, found, free_port};

use crate::{output, python, source, up};

const SDK: &str = "tests/outside/e2b_sdk.py";

#[tokio::test]
async fn the_python_sdk_works_with_the_variables_that_env_prints() {
    let up = up().await;
    assert_eq!(output(python(SDK).arg("lifecycle").arg(&up.programs.hatchway).envs(up.variables().await)), "passed\n");
}

#[tokio::test]
async fn the_python_sdk_works_with_a_domain_alone_and_a_tenants_key() {
    let up = up().await;
    let key = up.say(&["api-key", "create", "--role", "tenant", "--tenant", "acme"]).await;
    let mut sdk = python(SDK);
    sdk.arg("lifecycle").arg(&up.programs.hatchway).envs(up.variables().await).env("E2B_API_KEY", key.trim());
    assert_eq!(output(sdk.env_remove("E2B_API_URL").env_remove("E2B_SANDBOX_URL")), "passed\n");
}

#[tokio::test]
async fn the_javascript_sdk_works_with_the_variables_that_env_prints() {
    let up = up().await;
    let mut node = process::command("node");
    node.arg(source("target/js/e2b.mjs")).arg(&up.programs.hatchway).envs(up.variables().await);
    assert_eq!(output(&mut node), "passed\n");
}

/// A person at a terminal.
trait Seat {
    /// Returns the screen.
    fn act(&mut self, action: &str, with: &str) -> String;

    fn enter(&mut self, line: &str) {
        self.act("type", line);
        self.act("press", "Enter");
    }

    async fn sees(&mut self, words: &str) -> String {
        let mut screen = String::new();
        let looking = found("it is shown", async || {
            screen = self.act("look", "");
            screen.contains(words).then(|| screen.clone())
        });
        let seen = tokio::time::timeout(std::time::Duration::from_secs(40), looking).await;
        seen.unwrap_or_else(|_| panic!("no {words:?} in:\n{screen}"))
    }
}

async fn work_at(seat: &mut impl Seat, up: &Up, interrupt: &str) {
    let app = up.reach("demo", [0, 0], Default::default()).await;
    seat.enter("PS1='$ '; echo ready-$((1 + 1))");
    seat.sees("ready-2").await;
    seat.enter("vim -u NONE edited.txt");
    seat.sees("\"edited.txt\"").await;
    seat.act("type", "ityped in vim");
    seat.sees("typed in vim").await;
    app.act(Action::Move).await;
    seat.act("press", "Escape");
    seat.enter(":wq");
    seat.enter("before=$(stty size); echo saved-$(wc -c < edited.txt)");
    seat.sees("saved-13").await;
    seat.act("resize", "");
    seat.enter("until [ \"$(stty size)\" != \"$before\" ]; do sleep 0.05; done; sh -c 'echo resized-$((1 + 1)); exec sleep 999'");
    seat.sees("resized-2").await;
    seat.act("press", interrupt);
    seat.enter("echo status-$?");
    seat.sees("status-130").await;

    seat.enter("clear; n=0; until [ -e stop ]; do printf '%s,' $((n += 1)); sleep 0.03; done; echo; echo last-$n.");
    seat.sees("9,").await;
    app.act(Action::Move).await;
    up.end_part(app.show().await.worker.unwrap().as_str(), Signal::SIGKILL).await;
    seat.sees("reattached, to generation 3").await;
    std::fs::write(up.path("stop"), "").unwrap();
    let screen = seat.sees(".\n").await;
    let (numbers, last) = screen.rsplit_once("last-").unwrap();
    let numbers = numbers.lines().filter(|line| !line.contains("reattached")).map(str::trim).collect::<String>();
    let last: u32 = last.split('.').next().unwrap().parse().unwrap();
    assert_eq!(numbers, (1..=last).map(|number| format!("{number},")).collect::<String>());
}

struct Tmux(std::path::PathBuf);

impl Tmux {
    fn run(&self, words: &[&str]) -> String {
        output(process::command("tmux").args(["-f", "/dev/null", "-S"]).arg(&self.0).args(words))
    }
}

impl Seat for Tmux {
    fn act(&mut self, action: &str, with: &str) -> String {
        match action {
            "type" => self.run(&["send-keys", "-l", with]),
            "press" => self.run(&["send-keys", with]),
            "resize" => self.run(&["resize-window", "-x", "120", "-y", "60"]),
            _ => self.run(&["capture-pane", "-p"]),
        }
    }
}

impl Drop for Tmux {
    fn drop(&mut self) {
        self.run(&["kill-server"]);
    }
}

#[tokio::test]
async fn the_shell_runs_vim_under_tmux_survives_a_move_and_a_crash_and_restores_the_terminal() {
    let up = up().await;
    let mut tmux = Tmux(up.path("tmux"));
    let (hatchway, dir) = (up.programs.hatchway.display(), up.path("up"));
    let shell =
        format!("echo opening-$n; HATCHWAY_DIR={} {hatchway} shell demo -e HISTFILE=; status=$?", dir.display());
    let script = format!(
        "was=$(stty -g); for n in 1 2; do {shell}; [ $was = $(stty -g) ] && echo restored-$status; done; sleep 999"
    );
    tmux.run(&["new-session", "-d", "-x", "100", "-y", "50", &script]);
    work_at(&mut tmux, &up, "C-c").await;
    tmux.enter("exit 7");
    tmux.sees("restored-7\nopening-2").await;
    tmux.enter("echo again-$((1 + 1))");
    tmux.sees("again-2").await;
    up.say(&["sandbox", "restart", "demo"]).await;
    assert!(tmux.sees("restored-255").await.contains("the process is gone"));
}

struct Page(Child, Lines<BufReader<ChildStdout>>);

impl Seat for Page {
    fn act(&mut self, action: &str, with: &str) -> String {
        writeln!(self.0.stdin.as_mut().unwrap(), "{}", serde_json::json!([action, with])).unwrap();
        serde_json::from_str(&self.1.next().unwrap().unwrap()).unwrap()
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

#[tokio::test]
async fn the_xterm_page_does_the_same_in_chromium_and_comes_back_after_a_reload() {
    let (up, port) = (up().await, free_port().to_string());
    let mut server = Command::new("python3");
    server.args(["-u", "-m", "http.server", "--bind", "127.0.0.1", &port]).current_dir(source("target/js"));
    let mut server = Started::spawn(&mut server, &up.path("server.log"));
    server.line(|_| true).await;
    let token = up.say(&["token", "create", "demo", "--access", "exec"]).await;
    let socket = format!("ws://49983-demo.{}:{}/terminal", up.running.domain, up.running.http.port());
    let mut browser = python("tests/outside/terminal_page.py");
    browser.arg(format!("http://127.0.0.1:{port}/terminal.html#url={socket}&token={}", token.trim()));
    let mut browser = browser.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let answers = BufReader::new(browser.stdout.take().unwrap()).lines();
    let mut page = Page(browser, answers);

    found("there is a prompt", async || (!page.act("look", "").trim().is_empty()).then_some(())).await;
    work_at(&mut page, &up, "Control+c").await;
    page.act("reload", "");
    page.sees("last-").await;
    page.enter("echo same-$((n > 8))");
    page.sees("same-1").await;
    up.say(&["sandbox", "restart", "demo"]).await;
    page.sees("the process is gone").await;
    page.act("screenshot", concat!(env!("CARGO_TARGET_TMPDIR"), "/terminal.png"));
}
