//! What `demo` serves when `up` is given no command.

use anyhow::Result;
use axum::Router;
use axum::response::Html;
use hatchway_node::listen;

const PAGE: &str = "<!doctype html>
<meta charset=utf-8>
<meta name=color-scheme content='light dark'>
<title>Hatchway</title>
<body style='font: 1rem/1.5 system-ui, sans-serif; max-width: 34rem; margin: 20vh auto 0'>
<h1>Hello from the sandbox</h1>
<p>This request was checked by the proxy, by netgtw's manager and by the sandbox's gateway.
<p>To serve your own app: <code>hatchway up --port 8000 -- COMMAND</code>
";

pub async fn serve(port: u16) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listen::bind(([127, 0, 0, 1], port).into(), "--port")?)?;
    Ok(axum::serve(listener, Router::new().fallback(Html(PAGE))).await?)
}
