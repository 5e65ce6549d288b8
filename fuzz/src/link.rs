//! What a VMM and a guest say: the VSOCK handshake, the hello, the opening of a tunnel, and Connect's envelopes.

use std::future::poll_fn;
use std::task::Poll;

use bytes::BytesMut;
use futures_util::FutureExt;
use hatchway_api::guest::rpc::{self, Opened};
use hatchway_policy::examples::{execution, http};
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::frame::Kind;
use hatchway_tunnel::hello::{self, GuestHello};
use hatchway_tunnel::open::{GatewayCall, GuestAnswer, Notice, Open, ProxyCall, Resume, TunnelId, Verdict};
use hatchway_tunnel::{Ending, Stream, VERSION};
use tokio::io::{AsyncWriteExt, BufReader};

use crate::round_trips;

/// The line ends at the first line break, and what follows is left for the guest's hello.
pub fn handshake(input: &[u8]) -> bool {
    let mut rest = input;
    let line = hello::read_line(&mut rest).now_or_never().unwrap();
    let taken = input.len() - rest.len();
    let end = input.iter().take(32).position(|byte| *byte == b'\n');
    assert!(taken <= 32 && line.is_ok() == end.is_some() && end.is_none_or(|end| taken == end + 1));
    line.is_ok()
}

pub fn handshakes() -> Vec<Vec<u8>> {
    vec![b"OK 1073741824\n\0\x01".into(), b"CONNECT 4998\n".into()]
}

/// It takes its stated length, and what follows is left for the tunnels.
pub fn hello(input: &[u8]) -> bool {
    let mut rest = input;
    if hello::read::<GuestHello>(&mut rest).now_or_never().unwrap().is_err() {
        return false;
    }
    let [0, 1, high, low, json @ ..] = &input[..input.len() - rest.len()] else { panic!("another version was taken") };
    assert_eq!(json.len(), usize::from(u16::from_be_bytes([*high, *low])));
    round_trips::<GuestHello>(json)
}

pub fn hellos() -> Vec<Vec<u8>> {
    [None, Some(execution(1).sandbox)].map(|last_served| hello::frame(&GuestHello { last_served }).unwrap()).into()
}

fn open() -> Open {
    let id: TunnelId = serde_json::from_str("[1, 2]").unwrap();
    Open { purpose: http(80), id, resume: Some(Resume { park: id, sent: 1, taken: 2, backlog: 3 }) }
}

/// JSON is a call or an answer. Anything else is all that a guest sends on a link, on which one tunnel is asked for.
pub fn opening(input: &[u8]) -> bool {
    if input.first().is_some_and(u8::is_ascii_graphic) {
        let kinds =
            [round_trips::<ProxyCall>, round_trips::<GatewayCall>, round_trips::<Verdict>, round_trips::<Vec<Notice>>];
        return kinds.iter().any(|kind| kind(input));
    }
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        let (near, mut guest) = tokio::io::duplex(1 << 20);
        let (caller, frames) = connection::connect(BufReader::new(near), Pings::Seldom);
        tokio::spawn(frames);
        let tunnel = tokio::spawn(async move {
            let (_, wire) = caller.open::<GuestAnswer>(&GatewayCall::Open(open())).await.ok()?;
            let mut stream = Stream::new(open().id, wire);
            let ended = |cx: &mut std::task::Context<'_>| match (stream.pump(cx), stream.peer_end()) {
                (Ok(()), None) => Poll::Pending,
                _ => Poll::Ready(()),
            };
            poll_fn(ended).await;
            Some(stream.counts().1)
        });
        for bytes in [&[], input] {
            _ = guest.write_all(bytes).await;
            for _ in 0..4 {
                tokio::task::yield_now().await;
            }
        }
        drop(guest);
        tunnel.await.unwrap().inspect(|taken| assert!(*taken <= input.len() as u64)).is_some()
    })
}

pub fn openings() -> Vec<Vec<u8>> {
    let link = [
        Kind::Hello.frame(VERSION.into(), &[]),
        Kind::Answer.frame(1, br#"{"opened":{"backlog":0}}"#),
        Kind::Data.frame(1, b"bytes"),
        Kind::Credit.frame(1, &[0, 0, 1, 0]),
        Kind::Ping.frame(7, &[]),
        Kind::End.frame(1, &[Ending::Park as u8]),
    ];
    let call = ProxyCall::Open { sandbox: execution(1).sandbox.id, capability: "a.b.c".into(), open: open() };
    vec![
        link.concat(),
        serde_json::to_vec(&call).unwrap(),
        serde_json::to_vec(&Verdict::Admitted(GuestAnswer::Opened { backlog: 1 })).unwrap(),
    ]
}

/// Each takes its stated length, and one that is not whole takes nothing.
pub fn envelope(input: &[u8]) -> bool {
    let mut arrived = BytesMut::from(input);
    loop {
        let before = &input[input.len() - arrived.len()..];
        let opened = rpc::open::<serde_json::Value>(&mut arrived);
        let taken = before.len() - arrived.len();
        match opened {
            Ok(Opened::Message(_)) => assert_eq!(before[1..5], (taken as u32 - 5).to_be_bytes()),
            Ok(Opened::End) => return true,
            Ok(Opened::Incomplete) | Err(_) => {
                assert_eq!(taken, 0);
                return false;
            }
        }
    }
}

pub fn envelopes() -> Vec<Vec<u8>> {
    vec![[rpc::envelope(&serde_json::json!({ "event": { "data": "aGk=" } })), rpc::last_envelope(Ok(()))].concat()]
}
