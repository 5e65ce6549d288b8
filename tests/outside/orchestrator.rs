//! The example in docs/orchestrator.md, in place of `up`'s own driver.

use hatchway_policy::route::State;
use hatchway_testkit::process::{Signal, Started, family, signal};
use hatchway_testkit::web::{close_code, echo};
use hatchway_testkit::{found, until};

use crate::{python, up};

#[tokio::test]
async fn the_example_starts_moves_pauses_wakes_checkpoints_and_restarts_a_sandbox() {
    let up = up().await;
    let key = up.say(&["api-key", "create", "--role", "orchestrator"]).await;
    let mut example = python("docs/examples/orchestrator.py");
    example.env("HATCHWAY_URL", &up.running.control).env("HATCHWAY_CA", &up.running.ca).env("HATCHWAY_API_KEY", key);
    example.env("PATH", up.programs.hatchway.parent().unwrap());
    let (example, _) = Started::ready::<serde_json::Value>(&mut example, &up.path("example.log")).await;

    let app = up.app("guided").await;
    let mut socket = found("the app listens", async || app.visitor.try_websocket("/").await.ok()).await;
    let mut survives = async |generation: u64, worker: &str| {
        until("it is registered", async || app.show().await.generation == generation).await;
        assert_eq!(app.show().await.worker.unwrap().as_str(), worker);
        echo(&mut socket, "still here").await.unwrap();
    };
    survives(1, "worker-1").await;
    up.say(&["sandbox", "move", "guided"]).await;
    survives(2, "worker-2").await;

    let aborted = up.run(&["sandbox", "move", "guided", "--worker", "nowhere"]).await;
    assert!(String::from_utf8(aborted.stderr).unwrap().contains("no netgtw named nowhere"));
    survives(3, "worker-2").await;
    signal(example.pid(), Signal::SIGUSR1);
    survives(4, "worker-2").await;

    up.say(&["sandbox", "pause", "guided"]).await;
    assert_eq!(app.show().await.state, State::Paused);
    assert_eq!(app.visitor.post("/").await.generation(), 5);
    survives(5, "worker-1").await;

    let [_, guest, ..] = family(example.pid())[..] else { panic!("it has no guest") };
    signal(guest, Signal::SIGTERM);
    assert_eq!(close_code(&mut socket).await, Some(1012));
    until("the crash is mended", async || app.visitor.get("/").await.header("hatchway-generation") == "6").await;
    up.say(&["sandbox", "delete", "guided"]).await;
    assert_eq!(family(example.pid()), [example.pid()]);
}
