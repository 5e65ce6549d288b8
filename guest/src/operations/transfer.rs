//! Uploads and downloads, of files and of archives, in constant memory.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hatchway_api::guest::files::{Query, Written};
use hatchway_api::guest::rpc::{Empty, Fault, FaultCode};
use hatchway_transfer::channel::{Inlet, inlet, outlet};
use hatchway_transfer::{archive, at, replace};
use hatchway_tunnel::CHUNK;
use http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio::time::timeout;

use super::files::{make_parents, name_and_path, named};
use super::reply::{self, Answer};
use super::users::User;

const MOST_PARTS: usize = 100_000;
/// Many clients see an answer only once they have sent their whole request.
const DRAIN_LIMIT: Duration = Duration::from_secs(2);
const BYTES: &str = "application/octet-stream";

pub async fn download(user: Arc<User>, query: Query) -> Answer {
    let path = named(&user, &query.path)?;
    let [name, _] = name_and_path(&path);
    let opening = user.does(move |_| {
        let open = || {
            let metadata = path.metadata()?;
            if !metadata.is_file() {
                return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
            }
            // The size of a file in /proc or /sys says nothing, so one that may be small is simply read.
            let (file, mut first) = (File::open(&path)?, Vec::new());
            (&file).take(4 * CHUNK as u64).read_to_end(&mut first)?;
            let size = file.metadata()?.len();
            Ok((file, first, size))
        };
        Ok(open().map_err(at(&path))?)
    });
    let (mut file, first, size) = opening.await?;
    let mut response = if first.len() < 4 * CHUNK {
        reply::whole(BYTES, first)
    } else {
        let (rest, (mut outlet, body)) = (size.checked_sub(first.len() as u64), outlet());
        tokio::task::spawn_blocking(move || {
            outlet.write_all(&first)?;
            match rest {
                Some(rest) => outlet.copy(&file, rest)?,
                None => _ = io::copy(&mut file, &mut outlet)?,
            }
            outlet.finish()
        });
        let mut response = reply::streamed(BYTES, body);
        response.headers_mut().extend(rest.map(|_| (CONTENT_LENGTH, size.into())));
        response
    };
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC));
    response.headers_mut().extend(HeaderValue::try_from(disposition).map(|value| (CONTENT_DISPOSITION, value)));
    Ok(response)
}

pub async fn pack(user: Arc<User>, query: Query) -> Answer {
    let root = user.resolve(&query.path);
    let root = user.does(move |_| Ok(root.metadata().map_err(at(&root)).map(|_| root.clone())?)).await?;
    let (outlet, body) = outlet();
    drop(user.does(move |_| Ok(archive::pack(&root, outlet)?)));
    Ok(reply::streamed("application/x-tar", body))
}

pub async fn unpack(user: Arc<User>, query: Query, body: impl Stream<Item = io::Result<Bytes>>) -> Answer {
    let destination = user.resolve(&query.path);
    receive(&user, body, move |inlet| archive::unpack(inlet, &destination, &query.name)).await?;
    Ok(reply::json(&Empty {}))
}

/// The body is the file, or a form with files. If the query has a path, nothing is written anywhere else.
pub async fn upload(
    user: Arc<User>,
    query: Query,
    headers: &HeaderMap,
    body: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Answer {
    let invalid = |why: &dyn ToString| FaultCode::InvalidArgument.saying(why.to_string());
    let boundary = headers.get(CONTENT_TYPE).and_then(|value| multer::parse_boundary(value.to_str().ok()?).ok());
    let is_gzip = match headers.get(CONTENT_ENCODING) {
        Some(coding) if coding == "gzip" && boundary.is_none() => true,
        Some(coding) if coding != "identity" => return Err(invalid(&"only gzip is decoded, and not in a form")),
        _ => false,
    };
    let Some(boundary) = boundary else { return Ok(reply::json(&[store(&user, &query.path, is_gzip, body).await?])) };

    let (mut form, mut written) = (multer::Multipart::new(one_at_a_time(body), boundary), Vec::new());
    while let Some(part) = form.next_field().await.map_err(|error| invalid(&error))? {
        if part.name() != Some("file") {
            continue;
        }
        let path = match &*query.path {
            "" if written.len() < MOST_PARTS => file_name(&part),
            path if written.is_empty() => path.into(),
            _ => {
                return Err(invalid(&format!(
                    "a form holds one file if a path is given, and otherwise {MOST_PARTS} at most"
                )));
            }
        };
        written.push(store(&user, &path, false, part.map_err(io::Error::other)).await?);
    }
    if written.is_empty() { Err(invalid(&"the form has no part named `file`")) } else { Ok(reply::json(&written)) }
}

/// multer takes all that is ready into memory, and can fail if a form's first boundary and its end are ready together.
fn one_at_a_time<T>(body: impl Stream<Item = T>) -> impl Stream<Item = T> {
    body.map(Some).chain(stream::iter([None])).filter_map(async |piece| {
        tokio::task::yield_now().await;
        piece
    })
}

/// Clients escape these few characters in a form, and leave the percent sign itself as it is.
fn file_name(part: &multer::Field<'_>) -> String {
    let name = part.file_name().unwrap_or_default().replace("\\\\", "\\");
    ["%22", "%0A", "%0D"]
        .iter()
        .fold(name, |name, escape| name.replace(escape, &percent_decode_str(escape).decode_utf8_lossy()))
}

async fn store(
    user: &Arc<User>,
    path: &str,
    is_gzip: bool,
    body: impl Stream<Item = io::Result<Bytes>>,
) -> Result<Written, Fault> {
    let asked = named(user, path)?;
    let [name, path] = name_and_path(&asked);
    receive(user, body, move |mut inlet| {
        make_parents(&asked)?;
        let target = asked.canonicalize().unwrap_or(asked);
        match is_gzip {
            true => replace(&target, 0o666, &mut BufReader::with_capacity(CHUNK, MultiGzDecoder::new(inlet))),
            false => replace(&target, 0o666, &mut inlet),
        }
        .map_err(at(&target))
    })
    .await?;
    Ok(Written { name, path })
}

async fn receive(
    user: &Arc<User>,
    body: impl Stream<Item = io::Result<Bytes>>,
    work: impl FnOnce(Inlet) -> io::Result<()> + Send + 'static,
) -> Result<(), Fault> {
    let mut body = pin!(body.fuse());
    let (inlet, feeding) = inlet(&mut body);
    let (done, ()) = tokio::join!(user.does(move |_| Ok(work(inlet)?)), feeding);
    if done.is_err() {
        _ = timeout(DRAIN_LIMIT, body.try_for_each(async |_| Ok(()))).await;
    }
    done
}
