use std::pin::pin;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::*;
use crate::open::TunnelId;
use crate::{CHUNK, Ending, Stream, WINDOW};

const SECOND: Duration = Duration::from_secs(1);

/// The other end of a connection, by hand.
struct Peer(DuplexStream);

impl Peer {
    async fn say(&mut self, frames: &[Vec<u8>]) {
        _ = self.0.write_all(&frames.concat()).await;
    }

    /// Passes over frames of other kinds.
    async fn hear(&mut self, wanted: Kind) -> Frame {
        let mut decoder = Decoder::default();
        loop {
            let byte = [timeout(100 * SECOND, self.0.read_u8()).await.unwrap().unwrap()];
            if let Some(frame) = decoder.next(&mut &byte[..]).unwrap().filter(|frame| frame.kind == Some(wanted)) {
                return frame;
            }
        }
    }
}

fn hello() -> Vec<u8> {
    Kind::Hello.frame(VERSION.into(), &[])
}

fn calling(pings: Pings) -> (Caller, JoinHandle<Result<(), Broken>>, Peer) {
    let (near, far) = duplex(CHUNK);
    let (caller, frames) = connect(BufReader::new(near), pings);
    (caller, tokio::spawn(frames), Peer(far))
}

fn serving(io: DuplexStream) -> (UnboundedReceiver<Incoming>, JoinHandle<Result<(), Broken>>) {
    let (called, calls) = unbounded_channel();
    (calls, tokio::spawn(serve(BufReader::new(io), Pings::OnlyAnswer, move |call| _ = called.send(call))))
}

async fn both_ends(caller: &Caller, calls: &mut UnboundedReceiver<Incoming>) -> [Stream; 2] {
    let (near, far) = tokio::join!(caller.open::<()>(&()), async { calls.recv().await.unwrap().accept(&()) });
    [near.unwrap().1, far.unwrap()].map(|wire| Stream::new(TunnelId::fresh(), wire))
}

/// Gives the stream back, since dropping it would reset it.
async fn send(mut stream: Stream, mut bytes: Bytes) -> Stream {
    poll_fn(|cx| stream.poll_send(cx, &mut bytes)).await;
    stream.end(Ending::Eof);
    stream
}

async fn receive(mut stream: Stream) -> Vec<u8> {
    let mut all = Vec::new();
    poll_fn(|cx| {
        stream.pump(cx).unwrap();
        while !stream.front().is_empty() {
            all.extend_from_slice(&stream.take(stream.front().len()));
        }
        if stream.peer_end().is_some() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    all
}

#[tokio::test(start_paused = true)]
async fn tunnels_keep_their_own_bytes_and_one_that_stalls_blocks_no_other() {
    let (caller, _frames, Peer(far)) = calling(Pings::Often);
    let calls = &mut serving(far).0;
    let [stalled, mut unread] = both_ends(&caller, calls).await;
    let stalled = tokio::spawn(send(stalled, vec![0; 2 * WINDOW].into()));
    let mut transfers = Vec::new();
    for number in 0..20 {
        let [near, far] = both_ends(&caller, calls).await;
        let bytes: Bytes = (0..number * 50_001).map(|at| (at % 251 + number) as u8).collect();
        transfers.push((tokio::spawn(send(near, bytes.clone())), tokio::spawn(receive(far)), bytes));
    }
    for (_sent, received, bytes) in transfers {
        assert!(timeout(SECOND, received).await.unwrap().unwrap() == bytes);
    }
    unread.pump(&Context::from_waker(Waker::noop())).unwrap();
    assert_eq!((stalled.is_finished(), unread.counts().1), (false, WINDOW as u64));
}

#[tokio::test(start_paused = true)]
async fn busy_tunnels_take_turns_and_queue_little_for_a_peer_that_does_not_read() {
    let (caller, _frames, mut peer) = calling(Pings::Often);
    peer.say(&[hello()]).await;
    for number in 1..=11 {
        let answering = async {
            sleep(SECOND / 100).await;
            peer.say(&[Kind::Answer.frame(number, b"null"), Kind::Credit.frame(number, &[255; 4])]).await;
        };
        let wire = tokio::join!(caller.open::<()>(&()), answering).0.unwrap().1;
        let length = if number == 11 { 1 } else { 4 * WINDOW };
        tokio::spawn(send(Stream::new(TunnelId::fresh(), wire), vec![0; length].into()));
    }
    let mut ahead = 0;
    while let Frame { number: ..11, payload, .. } = peer.hear(Kind::Data).await {
        ahead += payload.len();
    }
    assert!(ahead <= 2 * WINDOW + 10 * CHUNK, "{ahead}");
}

#[tokio::test(start_paused = true)]
async fn a_frame_out_of_place_ends_the_connection() {
    let (answer, end) = (Kind::Answer.frame(1, b"null"), Kind::End.frame(1, &[0]));
    let (byte, window) = (Kind::Data.frame(1, b"x"), Kind::Data.frame(1, &[0; CHUNK]).repeat(WINDOW / CHUNK));
    let later_kind = [&[200][..], &byte[1..]].concat();
    for (case, frames) in [
        ("none", vec![hello(), answer.clone(), later_kind, window.clone(), Kind::Data.frame(2, b"x"), end.clone()]),
        ("no hello", vec![answer.clone()]),
        ("past the window", vec![hello(), answer.clone(), window, byte.clone()]),
        ("data before the answer", vec![hello(), Kind::Data.frame(1, b"")]),
        ("data after the end", vec![hello(), answer.clone(), end.clone(), byte]),
        ("two answers", vec![hello(), answer.clone(), answer.clone()]),
        ("two ends", vec![hello(), answer.clone(), end.clone(), end]),
        ("no such ending", vec![hello(), answer, Kind::End.frame(1, &[4])]),
        ("a call to the caller", vec![hello(), Kind::Call.frame(2, b"null")]),
        ("too long", vec![hello(), Kind::Data.header(2, CHUNK + 1).into()]),
    ] {
        let (caller, ended, mut peer) = calling(Pings::Often);
        let saying = async {
            peer.hear(Kind::Call).await;
            peer.say(&frames).await;
        };
        let _opened = tokio::join!(caller.open::<()>(&()), saying);
        let is_ended = matches!(timeout(SECOND, ended).await, Ok(Ok(Err(Broken::Garbled))));
        assert_eq!(is_ended, case != "none", "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn another_version_is_named_at_both_ends_and_so_is_a_call_that_is_not_understood() {
    let (caller, _frames, mut peer) = calling(Pings::Often);
    peer.say(&[Kind::Hello.frame(2, &[])]).await;
    assert!(matches!(caller.ask::<()>(&()).await, Err(Broken::Version)));
    assert_eq!(peer.hear(Kind::Hello).await.number, u64::from(VERSION));

    let (caller, _frames, Peer(far)) = calling(Pings::Often);
    let (mut calls, _) = serving(far);
    let (asked, read) = tokio::join!(caller.ask::<()>(&"new"), async { calls.recv().await.unwrap().read::<()>() });
    assert!(matches!((asked, read), (Err(Broken::Version), None)));
}

#[tokio::test(start_paused = true)]
async fn calls_past_the_limit_are_reset_and_a_number_is_never_used_twice() {
    let (near, far) = duplex(CHUNK);
    let ((calls, ended), mut peer, most) = (serving(near), Peer(far), 2 * MAX_TUNNELS as u64);
    let all = (1..=most + 1).map(|number| Kind::Call.frame(number, b"null"));
    peer.say(&[hello()].into_iter().chain(all).collect::<Vec<_>>()).await;
    assert_eq!((peer.hear(Kind::Reset).await.number, calls.len() as u64), (most + 1, most));
    drop(calls);
    peer.say(&[Kind::Call.frame(most, b"null")]).await;
    assert!(matches!(timeout(SECOND, ended).await, Ok(Ok(Err(Broken::Garbled)))));
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_is_pinged_once_a_minute_and_one_in_use_is_given_up_in_15_s() {
    let (caller, ended, mut peer) = calling(Pings::Seldom);
    let started = Instant::now();
    peer.say(&[hello()]).await;
    for due in [5, 65, 125] {
        let ping = peer.hear(Kind::Ping).await;
        assert_eq!(started.elapsed().as_secs(), due);
        peer.say(&[Kind::Pong.frame(ping.number, &[])]).await;
    }
    sleep(SECOND).await;
    let guessing = async {
        let ping = peer.hear(Kind::Ping).await;
        peer.say(&[Kind::Pong.frame(!ping.number, &[])]).await;
    };
    assert!(matches!(tokio::join!(caller.ask::<()>(&()), guessing).0, Err(Broken::Lost)));
    assert!(matches!(ended.await, Ok(Err(Broken::Silent))));
    assert_eq!(started.elapsed().as_secs(), 126 + 15);
}

#[tokio::test(start_paused = true)]
async fn calls_do_not_pile_up_for_a_peer_that_does_not_read() {
    let (caller, ended, _peer) = calling(Pings::Often);
    let (large, mut made) = ("x".repeat(CHUNK - 2), 0);
    while timeout(SECOND / 100, caller.ask::<()>(&large)).await.is_err() {
        made += CHUNK;
    }
    assert!(matches!(ended.await, Ok(Err(Broken::Silent))) && made <= (8 << 20) + CHUNK, "{made}");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_frames_is_read_a_turn_at_a_time() {
    for frame in [Kind::Ping.frame(0, &[]), Kind::Data.frame(1, &[0; CHUNK])] {
        let flood = [hello(), frame.repeat(4 * TURN_BYTES / frame.len())].concat();
        let mut unread = &flood[..];
        let io = BufReader::new(tokio::io::join(&mut unread, tokio::io::sink()));
        assert!(pin!(connect(io, Pings::Often).1).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let read = flood.len() - unread.len();
        assert!(read <= TURN_BYTES + CHUNK && read / frame.len() <= 2 * TURN_BYTES / FRAME_COST, "{read}");
    }
}
