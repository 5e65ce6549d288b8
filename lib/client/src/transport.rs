//! JSON over HTTP to one server or its replicas, on pooled connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use hatchway_api::{Code, Problem, Secret};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_rustls::{ConfigBuilderExt, FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{CipherSuite, ClientConfig, ConfigBuilder, NamedGroup, RootCertStore, ServerConfig, WantsVerifier};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A page of 1,000 sandboxes with the largest specs fits.
const MAX_ANSWER: usize = 128 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Problem),
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("{url} gave an answer that cannot be read: {cause}")]
    Unreadable { url: String, cause: String },
    #[error("{0}")]
    Setting(String),
    /// A proxy or a guest refused a request.
    #[error("{message}")]
    Sandbox { status: u16, message: String },
    #[error(transparent)]
    Guest(#[from] hatchway_api::guest::rpc::Fault),
    #[error(transparent)]
    File(#[from] std::io::Error),
}

impl Error {
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(problem) => Some(problem.code),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Transport {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    urls: Arc<[String]>,
    current: Arc<AtomicUsize>,
    headers: HeaderMap,
}

impl Transport {
    /// The server must prove `server_name`, or else the host in `url`. Plain `http://` is taken only on loopback.
    pub fn new(url: &str, tls: ClientConfig, server_name: Option<ServerName<'static>>) -> Result<Self, Error> {
        Self::over([url], tls, server_name)
    }

    /// To replicas, whose URLs have commas between them. It stays with one until that fails.
    pub fn to_any(urls: &str, tls: ClientConfig, server_name: Option<ServerName<'static>>) -> Result<Self, Error> {
        Self::over(urls.split(','), tls, server_name)
    }

    fn over<'a>(
        urls: impl IntoIterator<Item = &'a str>,
        tls: ClientConfig,
        server_name: Option<ServerName<'static>>,
    ) -> Result<Self, Error> {
        let urls = urls.into_iter().map(checked).collect::<Result<_, _>>()?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(Duration::from_secs(3)));
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        let mut client = Client::builder(TokioExecutor::new());
        if let Some(name) = server_name {
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
            // That is control, so concurrent first calls can share one connection.
            client.http2_only(true);
        }
        let client = client
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(Duration::from_secs(5))
            .http2_keep_alive_timeout(Duration::from_secs(5))
            .build(https.enable_all_versions().wrap_connector(tcp));
        Ok(Self { client, urls, current: Arc::default(), headers: HeaderMap::new() })
    }

    pub fn with_key(mut self, key: &Secret) -> Result<Self, Error> {
        let mut value = HeaderValue::from_str(&format!("Bearer {}", key.expose()))
            .map_err(|_| Error::Setting("the API key holds characters that no key has".into()))?;
        value.set_sensitive(true);
        self.headers.insert(AUTHORIZATION, value);
        Ok(self)
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&impl Serialize>,
        limit: Duration,
    ) -> Result<T, Error> {
        let body = body.map(serde_json::to_vec).transpose().map_err(|error| Error::Setting(error.to_string()))?;
        let call = async {
            let response = self.send(method, path, HeaderMap::new(), body.unwrap_or_default()).await?;
            let answer = self.read(self.accepted(response).await?, MAX_ANSWER).await?;
            serde_json::from_slice(if answer.is_empty() { b"null" } else { &answer }).map_err(|e| self.unreadable(e))
        };
        self.within(limit, call).await
    }

    pub async fn within<T>(&self, limit: Duration, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let late = |_| Error::Unreachable { url: self.url().into(), cause: format!("no answer in {limit:?}") };
        tokio::time::timeout(limit, call).await.map_err(late)?
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>, Error> {
        let (body, mut untried) = (Bytes::from(body), self.urls.len());
        loop {
            let url = self.url();
            let base = if path.is_empty() { url } else { url.trim_end_matches('/') };
            let request = Request::builder().method(&method).uri(format!("{base}{path}"));
            let request = request.header(CONTENT_TYPE, "application/json").body(Full::new(body.clone()));
            let mut request = request.map_err(|error| Error::Setting(error.to_string()))?;
            request.headers_mut().extend(self.headers.clone());
            request.headers_mut().extend(headers.clone());
            let error = match self.client.request(request).await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            self.pass_over(url);
            untried -= 1;
            // Only a call that was not sent may go to the next.
            if untried == 0 || !(error.is_connect() || method.is_safe()) {
                return Err(Error::Unreachable { url: url.into(), cause: root_cause(&error) });
            }
        }
    }

    /// For a call that may be repeated: it goes to each replica in turn, until one gives an answer of its own.
    pub async fn call_any<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        limit: Duration,
    ) -> Result<T, Error> {
        let mut untried = self.urls.len();
        loop {
            let url = self.url();
            untried -= 1;
            match self.call(Method::POST, path, Some(body), limit).await {
                Err(error) if error.code().is_none_or(|code| code.status().is_server_error()) => {
                    self.pass_over(url);
                    if untried == 0 {
                        return Err(error);
                    }
                }
                answered => return answered,
            }
        }
    }

    fn url(&self) -> &str {
        &self.urls[self.current.load(Ordering::Relaxed)]
    }

    /// Unless another call has moved on from it already.
    fn pass_over(&self, url: &str) {
        let next = |current: usize| (self.urls[current] == url).then_some((current + 1) % self.urls.len());
        _ = self.current.try_update(Ordering::Relaxed, Ordering::Relaxed, next);
    }

    /// Turns a refusal into its problem.
    pub async fn accepted(&self, response: Response<Incoming>) -> Result<Response<Incoming>, Error> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem = serde_json::from_slice::<Problem>(&self.read(response, 1 << 20).await?);
        Err(problem.map_or_else(|_| self.unreadable(status), Error::Refused))
    }

    pub async fn read(&self, response: Response<Incoming>, limit: usize) -> Result<Bytes, Error> {
        let body = Limited::new(response.into_body(), limit).collect().await;
        Ok(body.map_err(|error| self.unreachable(&*error))?.to_bytes())
    }

    pub(crate) fn unreachable(&self, error: &dyn std::error::Error) -> Error {
        Error::Unreachable { url: self.url().into(), cause: root_cause(error) }
    }

    fn unreadable(&self, cause: impl ToString) -> Error {
        Error::Unreadable { url: self.url().into(), cause: cause.to_string() }
    }
}

pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// The one source of cryptography for TLS.
pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    // First, as in browsers: it has fewer rounds than AES-256, and the quicker hash.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

pub fn tls_client() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_safe_default_protocol_versions().expect("the provider has suites for them")
}

pub fn tls_server() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let mut provider = CryptoProvider::clone(&provider());
    // rustls would choose it over X25519 for nearly every client that has no ML-KEM, at several times the cost.
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    let builder = ServerConfig::builder_with_provider(provider.into());
    builder.with_safe_default_protocol_versions().expect("the provider has suites for them")
}

/// Trusts the certificates in `ca_pem`, or else the system's.
pub fn trusting(ca_pem: Option<&str>) -> Result<ClientConfig, Error> {
    let builder = tls_client();
    let builder = match ca_pem {
        Some(pem) => builder.with_root_certificates(roots(pem)?),
        None => builder.with_native_roots().map_err(|error| Error::Setting(error.to_string()))?,
    };
    Ok(builder.with_no_client_auth())
}

/// Trusts the system's certificates, and those in `ca_pem` too.
pub fn also_trusting(ca_pem: Option<&str>) -> Result<ClientConfig, Error> {
    let mut roots = ca_pem.map_or(Ok(RootCertStore::empty()), roots)?;
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(tls_client().with_root_certificates(roots).with_no_client_auth())
}

pub fn roots(pem: &str) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    let certificates = CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes());
    roots.add_parsable_certificates(certificates.flatten());
    if roots.is_empty() { Err(Error::Setting("the CA holds no PEM certificate".into())) } else { Ok(roots) }
}

fn checked(url: &str) -> Result<String, Error> {
    let url = url.trim();
    let uri: Uri = url.parse().map_err(|_| Error::Setting(format!("{url:?} is not a URL")))?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let local = host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    if !(uri.scheme_str() == Some("https") || (uri.scheme_str() == Some("http") && local)) {
        return Err(Error::Setting(format!("{url:?} must begin with https://, or with http:// on loopback")));
    }
    Ok(url.into())
}
