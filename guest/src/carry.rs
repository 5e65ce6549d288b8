//! Carries one of the app's connections, on one tunnel after another.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use hatchway_policy::Purpose;
use hatchway_tunnel::open::{GuestAnswer, Incoming, Open};
use hatchway_tunnel::pipe::Pipe;
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::splice::Splice;
use hatchway_tunnel::{Broken, Credit, Ending, Stream};
use tokio_util::either::Either;

use crate::dial::dial;
use crate::link::Seat;
use crate::{Guest, operations};

pub async fn open(guest: Arc<Guest>, mut call: Incoming, open: Open, mut seat: Seat) -> Result<(), Broken> {
    let dialled = match open.purpose {
        Purpose::ServicePort { port, .. } => tokio::select! {
            dialled = Box::pin(dial(port)) => dialled.map(Either::Left),
            () = call.abandoned() => return Ok(()),
        },
        Purpose::Control { access } => Ok(Either::Right(operations::serve(guest.clone(), access))),
    };
    let mut splice = match dialled {
        Ok(socket) => Splice::new(socket),
        Err(answer) => {
            call.answer(&answer);
            return Ok(());
        }
    };
    let mut stream = Stream::new(open.id, call.accept(&GuestAnswer::Opened { backlog: 0 })?);

    loop {
        let finished = poll_fn(|cx| poll_tunnel(&mut splice, &mut stream, &mut seat, cx)).await;
        let claimed = stream.parked().map(|account| guest.parked.park(open.purpose, account));
        // Only now, so that a drain is not confirmed before this stream can be claimed.
        drop(seat);
        if finished {
            return Ok(());
        }
        // With or without a future, what is in the backlog still goes to the app.
        let delivering = poll_fn(|cx| splice.poll(&mut stream, cx));
        let Some(claimed) = claimed else {
            delivering.await;
            return Ok(());
        };
        let claim = tokio::select! {
            claim = claimed => claim.map_err(|_| Broken::Reset)?,
            _ = delivering => return Ok(()),
        };
        let backlog = stream.parked().ok_or(Broken::Reset)?.backlog;
        stream.resume(claim.id, claim.call.accept(&GuestAnswer::Opened { backlog })?, backlog, claim.peer_backlog);
        seat = claim.seat;
    }
}

/// Ready when the stream has left its tunnel: true if nothing is left to do.
fn poll_tunnel(
    splice: &mut Splice<Either<Socket, Pipe>>,
    stream: &mut Stream,
    seat: &mut Seat,
    cx: &mut Context<'_>,
) -> Poll<bool> {
    if stream.pump(cx).is_err() {
        return Poll::Ready(stream.peer_end() == Some(Ending::Abort));
    }
    if seat.is_draining(cx) {
        stream.set_credit(Credit::AsTaken);
        // The proxy decides when to park, so that a request can have its grace, unless its half has already ended.
        if stream.peer_end() == Some(Ending::Eof) {
            stream.park();
        }
    }
    match splice.poll(stream, cx) {
        Poll::Pending if stream.has_tunnel() => Poll::Pending,
        spliced => Poll::Ready(spliced.is_ready()),
    }
}
