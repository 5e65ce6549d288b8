//! Serves control operations, as HTTP/1.1 on a tunnel whose purpose is `control`.

mod files;
mod output;
pub mod process;
mod reply;
mod transfer;
pub mod users;
pub mod watcher;
mod websocket;

use std::convert::Infallible;
use std::sync::Arc;

use base64::Engine;
use futures_util::{StreamExt, stream};
use hatchway_api::guest::Operation;
use hatchway_api::guest::files::{Events, Query, Watched};
use hatchway_api::guest::process::*;
use hatchway_api::guest::rpc::{self, Data, Empty, Fault, FaultCode};
use hatchway_policy::Access;
use hatchway_tunnel::pipe::Pipe;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::output::{Channel, Piece, Reader};
use self::process::Process;
use self::reply::{Answer, Envelopes, Reply, message};
use self::users::User;
use self::watcher::Watcher;
use crate::Guest;

/// Gives the socket for a tunnel to be spliced to.
pub fn serve(guest: Arc<Guest>, access: Access) -> Pipe {
    let service = service_fn(move |request: Request<Incoming>| {
        let guest = guest.clone();
        async move {
            let (mut head, body) = request.into_parts();
            let answer = answer(guest, access, &mut head, body).await;
            Ok::<_, Infallible>(answer.unwrap_or_else(|fault| reply::failure(fault, &head.headers)))
        }
    });
    let (near, far) = Pipe::pair();
    let connection = http1::Builder::new().header_read_timeout(None).serve_connection(TokioIo::new(far), service);
    tokio::spawn(connection.with_upgrades());
    near
}

async fn answer(guest: Arc<Guest>, access: Access, head: &mut Parts, body: Incoming) -> Answer {
    let operation = Operation::of(&head.method, head.uri.path()).filter(|operation| operation.access() == access);
    let operation =
        operation.ok_or_else(|| FaultCode::PermissionDenied.saying("this tunnel is not for that operation"))?;
    let (headers, processes) = (&head.headers, &guest.processes);
    let user = || guest.user(&user_name(headers)?);
    let user_and_query = || Query::of(&head.uri).and_then(|query| Ok((guest.user(&query.username)?, query)));
    let done = |()| reply::json(&Empty {});
    match operation {
        Operation::Start => {
            let start = Envelopes::new(body).only().await?;
            let (process, reader) = process::start(&guest, &*user()?, start)?;
            reply::deadline(headers).into_iter().for_each(|limit| process.clone().kill_after(limit));
            Ok(follow(&process, reader, headers))
        }
        Operation::Connect => {
            let process = processes.find(&Envelopes::new(body).only::<Selected>().await?.process)?;
            Ok(follow(&process, process.output.reader(u64::MAX, false), headers))
        }
        Operation::ListProcesses => {
            message(body).await.map(|Empty {}| reply::json(&Listing { processes: processes.list() }))
        }
        Operation::Update => {
            let Update { process, pty } = message(body).await?;
            let process = processes.find(&process)?;
            pty.iter().try_for_each(|pty| process.resize(pty.size)).map(done)
        }
        Operation::SendInput => {
            let SendInput { process, input } = message(body).await?;
            give(&*processes.find(&process)?, input).await.map(done)
        }
        Operation::StreamInput => stream_input(&guest, Envelopes::new(body)).await,
        Operation::SendSignal => {
            let SendSignal { process, signal } = message(body).await?;
            processes.find(&process)?.signal(signal.number()).map(done)
        }
        Operation::CloseStdin => {
            processes.find(&message::<Selected>(body).await?.process)?.close_input().await.map(done)
        }

        Operation::Stat => blocking(user()?, body, files::stat).await,
        Operation::ListDir => blocking(user()?, body, files::list).await,
        Operation::MakeDir => blocking(user()?, body, files::make_dir).await,
        Operation::Move => blocking(user()?, body, files::rename).await,
        Operation::Remove => blocking(user()?, body, files::remove).await,

        Operation::WatchDir => {
            let watcher = Watcher::start(user()?, Envelopes::new(body).only().await?).await?;
            let events = stream::unfold(watcher, async |mut it| {
                Some((it.next().await.into_event().map(Watched::Filesystem), it))
            });
            let started = stream::iter([Ok(Watched::Start(Empty {}))]);
            Ok(reply::messages(headers, &Watched::Keepalive(Empty {}), started.chain(events)))
        }
        Operation::CreateWatcher => {
            let watcher_id = guest.watchers.keep(Watcher::start(user()?, message(body).await?).await?);
            Ok(reply::json(&hatchway_api::guest::files::Watcher { watcher_id }))
        }
        Operation::GetWatcherEvents => {
            Ok(reply::json(&Events { events: guest.watchers.events(watcher_id(body).await?)? }))
        }
        Operation::RemoveWatcher => guest.watchers.remove(&watcher_id(body).await?).map(drop).map(done),

        Operation::Download | Operation::Pack | Operation::Upload | Operation::Unpack => {
            let (user, query) = user_and_query()?;
            match operation {
                Operation::Download => transfer::download(user, query).await,
                Operation::Pack => transfer::pack(user, query).await,
                Operation::Upload => transfer::upload(user, query, headers, reply::pieces(body)).await,
                _ => transfer::unpack(user, query, reply::pieces(body)).await,
            }
        }
        Operation::Health => {
            let mut response = Reply::default();
            *response.status_mut() = StatusCode::NO_CONTENT;
            Ok(response)
        }
        Operation::Terminal | Operation::Watch => websocket::accept(guest.clone(), operation, head),
    }
}

/// Empty if none is named.
fn user_name(headers: &HeaderMap) -> Result<String, Fault> {
    let Some(encoded) = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic ")) else {
        return Ok(String::new());
    };
    let pair = base64::engine::general_purpose::STANDARD
        .decode(encoded)
        .map_err(|it| FaultCode::InvalidArgument.saying(it))?;
    Ok(String::from_utf8_lossy(&pair).split(':').next().unwrap_or_default().into())
}

async fn blocking<Asked: DeserializeOwned + Send + 'static, Said: Serialize + 'static>(
    user: Arc<User>,
    body: Incoming,
    work: fn(&User, Asked) -> Result<Said, Fault>,
) -> Answer {
    let asked = message(body).await?;
    user.does(move |user| work(user, asked).map(|said| reply::json(&said))).await
}

async fn watcher_id(body: Incoming) -> Result<String, Fault> {
    Ok(message::<hatchway_api::guest::files::Watcher>(body).await?.watcher_id)
}

fn follow(process: &Process, reader: Reader, headers: &HeaderMap) -> Reply {
    let events = stream::unfold(Some(reader), async |reader| {
        let reader = reader?;
        Some(match reader.next().await {
            Piece::Bytes(Channel::Stdout, bytes) => (Ok(Event::Data(Output::Stdout(Data(bytes)))), Some(reader)),
            Piece::Bytes(Channel::Stderr, bytes) => (Ok(Event::Data(Output::Stderr(Data(bytes)))), Some(reader)),
            Piece::Bytes(Channel::Pty, bytes) => (Ok(Event::Data(Output::Pty(Data(bytes)))), Some(reader)),
            Piece::End(end) => (Ok(Event::End(end)), None),
            Piece::Skipped(bytes) => {
                let message = format!("{bytes} bytes of output were dropped while this stream was not being read");
                (Err(FaultCode::DataLoss.saying(message)), None)
            }
        })
    });
    let events = stream::iter([Ok(Event::Start { pid: process.about.pid })]).chain(events);
    let keepalive = Progress { event: Event::Keepalive(Empty {}) };
    reply::messages(headers, &keepalive, events.map(|event| event.map(|event| Progress { event })))
}

async fn give(process: &Process, input: Input) -> Result<(), Fault> {
    match (input, process.has_terminal) {
        (Input::Stdin(Data(bytes)), false) | (Input::Pty(Data(bytes)), true) => process.write(bytes).await,
        (Input::Stdin(_), true) => {
            Err(FaultCode::FailedPrecondition.saying("the process has a terminal; send input to that"))
        }
        (Input::Pty(_), false) => Err(FaultCode::FailedPrecondition.saying("the process has no terminal")),
    }
}

async fn stream_input(guest: &Guest, mut messages: Envelopes) -> Answer {
    let mut process = None;
    while let Some(message) = messages.next().await? {
        match (message, &process) {
            (StreamInput::Start(selected), _) => process = Some(guest.processes.find(&selected.process)?),
            (StreamInput::Data { input }, Some(process)) => give(process, input).await?,
            (StreamInput::Data { .. }, None) => return Err(FaultCode::InvalidArgument.saying("name the process first")),
            (StreamInput::Keepalive(_), _) => {}
        }
    }
    Ok(reply::whole(rpc::STREAMING, [rpc::envelope(&Empty {}), rpc::last_envelope(Ok(()))].concat()))
}
