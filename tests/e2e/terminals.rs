//! Terminals and watches, across planned moves and crashes.

use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::files::Change;
use hatchway_api::guest::socket::Tell;
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_client::Sandbox;
use hatchway_client::sandbox::Socket;
use hatchway_policy::{Access, Purpose};
use hatchway_testkit::process::Signal;
use hatchway_testkit::soon;
use hatchway_testkit::web::close_code;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::operations::inside;
use crate::{at_once, up};

async fn open(sandbox: &Sandbox, operation: Operation, first: Value) -> Socket {
    let mut socket = sandbox.socket(operation).await.unwrap();
    socket.send(first.to_string().into()).await.unwrap();
    socket
}

/// The next text message. Output before it is added to `output`.
async fn told(socket: &mut Socket, output: &mut Vec<u8>) -> Tell {
    loop {
        match soon("a message", socket.next()).await.unwrap().unwrap() {
            Message::Binary(bytes) => output.extend(bytes),
            text => return serde_json::from_str(text.to_text().unwrap()).unwrap(),
        }
    }
}

fn script(script: &str) -> Value {
    json!({ "type": "start", "cmd": "sh", "args": ["-c", script] })
}

#[tokio::test]
async fn a_terminal_in_full_flow_loses_and_repeats_nothing_across_crashes_and_replays_no_input() {
    let up = up().await;
    let app = up.app("flowing").await;
    let counting = "stty -echo -onlcr; read first; seq 999999999 & read stop; kill $!; wait; echo; echo $first $stop";
    let (mut socket, mut output) = (open(&app.sandbox(&up), Operation::Terminal, script(counting)).await, Vec::new());
    assert!(matches!(told(&mut socket, &mut output).await, Tell::Attached { offset: 0, .. }));
    socket.send(Message::binary("once\n")).await.unwrap();
    for generation in [1, 2, 3] {
        let before = output.len();
        while output.len() < before + 3_000_000 {
            output.extend(socket.next().await.unwrap().unwrap().into_data());
        }
        let worker = app.show().await.worker.unwrap();
        let (tell, ()) = tokio::join!(told(&mut socket, &mut output), up.end_part(worker.as_str(), Signal::SIGKILL));
        assert_eq!(tell, Tell::Reattached { generation, offset: output.len() as u64 });
        tokio::select! { tell = told(&mut socket, &mut output) => panic!("{tell:?}"), _ = app.act(Action::Move) => {} }
    }
    socket.send(Message::binary("last\n")).await.unwrap();
    assert_eq!(told(&mut socket, &mut output).await, Tell::Exit { code: 0 });
    let text = String::from_utf8(output).unwrap();
    // The first line may have been echoed, and the count was cut anywhere.
    let lines: Vec<_> = text.lines().skip_while(|line| *line != "1").collect();
    assert_eq!(lines.last(), Some(&"once last"));
    assert!(lines[..lines.len() - 4].iter().zip(1..).all(|(line, number)| line.parse() == Ok(number)));
}

#[tokio::test]
async fn a_client_comes_back_by_offset_and_is_told_what_is_no_longer_kept_and_when_the_process_is_gone() {
    let up = up().await;
    let app = up.app("resumed").await;
    let (sandbox, mut output) = (app.sandbox(&up), Vec::new());
    let mut socket = open(&sandbox, Operation::Terminal, script("head -c 9000000 /dev/zero; printf end; exit 4")).await;
    let Tell::Attached { id, .. } = told(&mut socket, &mut output).await else { panic!() };
    assert_eq!((told(&mut socket, &mut output).await, output.len()), (Tell::Exit { code: 4 }, 9_000_003));

    for offset in [9_000_001, 0] {
        let mut socket =
            open(&sandbox, Operation::Terminal, json!({ "type": "attach", "id": id, "offset": offset })).await;
        let (mut output, mut at) = (Vec::new(), offset);
        assert!(matches!(told(&mut socket, &mut output).await, Tell::Attached { offset: from, .. } if from == offset));
        while let Tell::Skipped { bytes } = told(&mut socket, &mut output).await {
            at += bytes;
        }
        assert!(at > 4_000_000 && at + output.len() as u64 == 9_000_003 && output.ends_with(b"nd"));
    }

    let mut socket = open(&sandbox, Operation::Terminal, script("sleep 999")).await;
    told(&mut socket, &mut output).await;
    app.act(Action::Restart).await;
    assert_eq!((told(&mut socket, &mut output).await, close_code(&mut socket).await), (Tell::Gone, Some(1000)));
}

#[tokio::test]
async fn a_terminal_ends_with_its_token_a_pinned_one_is_not_reattached_and_a_watch_starts_no_process() {
    let up = up().await;
    let (app, mut output) = (up.app("bounded").await, Vec::new());
    let holding = |credential| Sandbox::new(up.proxies(), app.id.clone(), credential).unwrap();
    let pinned = up.operator.capability(&app.id, Purpose::Control { access: Access::Exec }).await.unwrap().capability;
    let reader =
        up.operator.create_token(&app.id, &NewToken { access: Some(vec![Access::Read]), ..NewToken::default() }).await;
    let reader = reader.unwrap().token;

    let mut socket = open(&holding(&reader), Operation::Watch, script("touch escaped")).await;
    assert!(matches!(told(&mut socket, &mut output).await, Tell::Error { code, .. } if code == "invalid_argument"));
    let mut socket = open(&holding(&pinned), Operation::Terminal, script("sleep 999")).await;
    told(&mut socket, &mut output).await;
    app.act(Action::Move).await;
    assert!(matches!(told(&mut socket, &mut output).await, Tell::Error { code, .. } if code == "stale_execution"));

    let mut socket = open(&app.sandbox(&up), Operation::Terminal, script("sleep 999")).await;
    told(&mut socket, &mut output).await;
    up.operator.revoke_token(&app.token.about.id).await.unwrap();
    assert_eq!(at_once(close_code(&mut socket)).await, Some(1008));
    assert!(!inside(&up, &app, "escaped").exists());
}

#[tokio::test]
async fn a_watch_follows_new_and_renamed_directories_misses_nothing_in_a_move_and_asks_for_a_rescan_after_a_crash() {
    let up = up().await;
    let app = up.app("watched").await;
    let mut socket =
        open(&app.sandbox(&up), Operation::Watch, json!({ "type": "watch", "path": ".", "recursive": true })).await;
    let (at, mut next) = (|name| inside(&up, &app, name), async || told(&mut socket, &mut Vec::new()).await);
    let changed = |change, path: &str| Tell::Changed { change, path: path.into() };
    assert_eq!(next().await, Tell::Watching);
    std::fs::create_dir(at("a")).unwrap();
    assert_eq!(next().await, changed(Change::Create, "a"));
    app.act(Action::Pause).await;
    std::fs::rename(at("a"), at("b é")).unwrap();
    app.act(Action::Resume).await;
    assert_eq!([next().await, next().await], [changed(Change::Rename, "a"), changed(Change::Create, "b é")]);
    std::fs::create_dir(at("b é/c")).unwrap();
    assert_eq!(next().await, changed(Change::Create, "b é/c"));

    up.end_part(app.show().await.worker.unwrap().as_str(), Signal::SIGKILL).await;
    assert_eq!(next().await, Tell::Rescan);
    std::fs::remove_dir(at("b é/c")).unwrap();
    assert_eq!(next().await, changed(Change::Remove, "b é/c"));
}
