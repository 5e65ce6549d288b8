//! The webhook that control calls the driver on.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use hatchway_api::now;
use hatchway_api::webhook::{NewWebhook, WebhookCall};
use hatchway_client::{Client, webhook};
use tokio::net::TcpListener;

use crate::driver::Driver;

pub async fn serve(driver: Arc<Driver>, orchestrator: &Client) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    let secret = orchestrator.set_webhook(&NewWebhook { url, ca: None }).await?.secret;
    let answer = async move |headers: HeaderMap, body: Bytes| {
        if !webhook::verify(&secret, &headers, &body, now()) {
            return Err((StatusCode::UNAUTHORIZED, "the signature is wrong".to_owned()));
        }
        // In a task of its own, so that it is never left half done.
        let done = tokio::spawn(async move {
            let call: WebhookCall = serde_json::from_slice(&body)?;
            driver.carry_out(call.ask, &call.sandbox.id, call.worker).await
        });
        done.await
            .unwrap_or_else(|panic| Err(panic.into()))
            .map_err(|error| (StatusCode::CONFLICT, format!("{error:#}")))
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(answer))).into_future());
    Ok(())
}
