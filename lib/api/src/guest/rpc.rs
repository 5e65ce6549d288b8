//! The Connect protocol with its JSON codec: the envelopes of a stream, errors, and bytes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::{Buf, Bytes, BytesMut};
use hatchway_policy::words;
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub const UNARY: &str = "application/json";
pub const STREAMING: &str = "application/connect+json";
pub const LARGEST_MESSAGE: usize = 32 << 20;
const END_OF_STREAM: u8 = 2;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub code: FaultCode,
    pub message: String,
}

words! {
    pub enum FaultCode {
        InvalidArgument = "invalid_argument",
        FailedPrecondition = "failed_precondition",
        NotFound = "not_found",
        AlreadyExists = "already_exists",
        /// There is no such user.
        Unauthenticated = "unauthenticated",
        PermissionDenied = "permission_denied",
        /// A limit of the guest's own.
        ResourceExhausted = "resource_exhausted",
        /// The disk is full.
        OutOfRange = "out_of_range",
        DeadlineExceeded = "deadline_exceeded",
        /// Output or events were dropped, since their reader had stopped.
        DataLoss = "data_loss",
        Internal = "internal",
    }
}

impl FaultCode {
    pub fn saying(self, message: impl ToString) -> Fault {
        Fault { code: self, message: message.to_string() }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => StatusCode::BAD_REQUEST,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::AlreadyExists => StatusCode::CONFLICT,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::PermissionDenied => StatusCode::FORBIDDEN,
            Self::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Self::OutOfRange => StatusCode::INSUFFICIENT_STORAGE,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Self::DataLoss | Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::*;
        let code = match error.kind() {
            NotFound => FaultCode::NotFound,
            AlreadyExists => FaultCode::AlreadyExists,
            PermissionDenied | ReadOnlyFilesystem => FaultCode::PermissionDenied,
            StorageFull | QuotaExceeded | FileTooLarge => FaultCode::OutOfRange,
            InvalidInput | InvalidData | InvalidFilename | NotADirectory | IsADirectory | ArgumentListTooLong => {
                FaultCode::InvalidArgument
            }
            DirectoryNotEmpty | CrossesDevices | BrokenPipe => FaultCode::FailedPrecondition,
            _ => FaultCode::Internal,
        };
        code.saying(error)
    }
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Empty {}

#[derive(Serialize, Deserialize)]
struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Fault>,
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Fault> {
    serde_json::from_slice(json).map_err(|error| FaultCode::InvalidArgument.saying(error))
}

pub fn envelope(message: &impl Serialize) -> Bytes {
    enclose(0, message)
}

pub fn last_envelope(ended: Result<(), Fault>) -> Bytes {
    enclose(END_OF_STREAM, &EndOfStream { error: ended.err() })
}

fn enclose(flags: u8, message: &impl Serialize) -> Bytes {
    let mut bytes = vec![flags, 0, 0, 0, 0];
    serde_json::to_writer(&mut bytes, message).expect("plain data serialises");
    let length = bytes.len() as u32 - 5;
    bytes[1..5].copy_from_slice(&length.to_be_bytes());
    bytes.into()
}

pub enum Opened<T> {
    Message(T),
    End,
    Incomplete,
}

/// Takes the first envelope off what has arrived. A stream that ends in an error gives that.
pub fn open<T: DeserializeOwned>(arrived: &mut BytesMut) -> Result<Opened<T>, Fault> {
    let Some(&[flags, ref length @ ..]) = arrived.first_chunk::<5>() else { return Ok(Opened::Incomplete) };
    let length = u32::from_be_bytes(*length) as usize;
    if length > LARGEST_MESSAGE {
        return Err(FaultCode::ResourceExhausted.saying("a message is over 32 MiB"));
    }
    let Some(json) = arrived.get(5..5 + length) else { return Ok(Opened::Incomplete) };
    let opened = match flags {
        0 => Opened::Message(parse(json)?),
        END_OF_STREAM => parse::<EndOfStream>(json)?.error.map_or(Ok(Opened::End), Err)?,
        _ => return Err(FaultCode::InvalidArgument.saying("messages may not be compressed")),
    };
    arrived.advance(5 + length);
    Ok(opened)
}

/// Bytes, which are base64 in JSON.
#[derive(Debug, Clone)]
pub struct Data(pub Bytes);

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes.into()))
    }
}
