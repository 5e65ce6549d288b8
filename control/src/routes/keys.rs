//! Signing keys, and backups.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hatchway_api::event::EventKind;
use hatchway_api::operator::Keys;
use hatchway_api::operator::Role::Operator;
use hatchway_policy::KeyId;
use hatchway_policy::bundle::JwkSet;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use tokio_util::io::ReaderStream;
use utoipa_axum::routes;

use super::extract::Path;
use super::{Routes, Shared};
use crate::auth::Caller;
use crate::failure::Outcome;
use crate::store::Happening;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(show_bundle))
        .routes(routes!(list_keys))
        .routes(routes!(rotate_keys))
        .routes(routes!(replace_keys))
        .routes(routes!(revoke_key))
        .routes(routes!(back_up))
}

/// The public keys that capabilities are verified with, as a JWK set
#[utoipa::path(get, path = "/.well-known/jwks.json", security(()), responses((status = OK, body = JwkSet)))]
async fn show_bundle(State(control): Shared) -> Json<JwkSet> {
    Json(control.keys.load().bundle.clone().into())
}

/// List signing keys, and how a rotation stands
#[utoipa::path(get, path = "/v1/keys", responses((status = OK, body = Keys)))]
async fn list_keys(State(control): Shared, caller: Caller) -> Outcome<Json<Keys>> {
    caller.must_be(&[Operator])?;
    control.keys().await.map(Json)
}

/// Begin a rotation
///
/// The next key signs once every connected receiver holds it. `rotation` is absent from then on.
#[utoipa::path(post, path = "/v1/keys/rotate", responses((status = OK, body = Keys)))]
async fn rotate_keys(State(control): Shared, caller: Caller) -> Outcome<Json<Keys>> {
    caller.must_be(&[Operator])?;
    control.begin_rotation(caller.name()).await?;
    let keys = control.keys().await;
    control.sweep.notify_one();
    keys.map(Json)
}

/// Revoke every key, and sign with new ones
#[utoipa::path(post, path = "/v1/keys/replace", responses((status = OK, body = Keys)))]
async fn replace_keys(State(control): Shared, caller: Caller) -> Outcome<Json<Keys>> {
    caller.must_be(&[Operator])?;
    control.revoke_keys(caller.name(), None).await?;
    control.keys().await.map(Json)
}

/// Revoke a key
///
/// Its capabilities are refused, and the streams of clients who presented one end. Token holders notice nothing.
#[utoipa::path(delete, path = "/v1/keys/{kid}", params(("kid" = KeyId, Path)), responses((status = OK, body = Keys)))]
async fn revoke_key(State(control): Shared, caller: Caller, Path(kid): Path<KeyId>) -> Outcome<Json<Keys>> {
    caller.must_be(&[Operator])?;
    control.revoke_keys(caller.name(), Some(&kid)).await?;
    control.keys().await.map(Json)
}

/// Take a backup
///
/// A consistent copy of the store. The private keys in it are encrypted, and the secret is not in it.
#[utoipa::path(post, path = "/v1/backup", responses((status = OK, content_type = "application/vnd.sqlite3")))]
async fn back_up(State(control): Shared, caller: Caller) -> Outcome<Response> {
    caller.must_be(&[Operator])?;
    let copy = async {
        let (file, path) = tempfile::NamedTempFile::new_in(&control.settings.storage.dir)?.into_parts();
        control.store.copy_to(&path).await?;
        anyhow::Ok((file.metadata()?.len(), tokio::fs::File::from_std(file)))
    };
    let (size, file) = copy.await?;
    let mut tx = control.store.write().await?;
    tx.note(caller.name(), Happening::new(EventKind::BackedUp)).await?;
    tx.commit().await?;
    let headers = [(CONTENT_TYPE, "application/vnd.sqlite3".to_owned()), (CONTENT_LENGTH, size.to_string())];
    Ok((headers, Body::from_stream(ReaderStream::with_capacity(file, 256 * 1024))).into_response())
}
