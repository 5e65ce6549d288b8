//! The API. The OpenAPI document is made from the same handlers and types that serve it.

mod e2b;
mod executions;
mod explain;
mod extract;
mod internal;
mod keys;
mod operator;
mod sandboxes;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::get;
use hatchway_api::{Code, Problem};
use http::StatusCode;
use utoipa::OpenApi;
use utoipa::openapi::request_body::RequestBody;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, Required, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::Control;
use crate::failure::{Failure, fail};

type Routes = OpenApiRouter<Arc<Control>>;
type Shared = axum::extract::State<Arc<Control>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Hatchway control", description = "Sandboxes, their executions and tokens, and the fleet's keys."),
    components(schemas(Problem, hatchway_api::webhook::WebhookCall)),
    security(("api_key" = [])),
)]
struct Document;

pub fn router(control: Arc<Control>) -> Router {
    let public =
        [sandboxes::routes, executions::routes, tokens::routes, explain::routes, keys::routes, operator::routes];
    let public = public.iter().fold(Routes::with_openapi(Document::openapi()), |all, routes| all.merge(routes()));
    let (router, document) = public.split_for_parts();
    let document = axum::Json(Arc::new(finished(document)));
    let wrong_method = async || {
        let problem = Problem::new(Code::BadRequest, "this path does not take that method");
        Failure(problem.with_status(StatusCode::METHOD_NOT_ALLOWED))
    };
    router
        .route("/v1/openapi.json", get(async move || document))
        .merge(internal::routes())
        .nest(hatchway_api::internal::path::E2B, e2b::routes())
        .fallback(async || fail(Code::NotFound, "there is no such path; /v1/openapi.json lists those of this version"))
        .method_not_allowed_fallback(wrong_method)
        .layer(DefaultBodyLimit::max(control.settings.max_body))
        .with_state(control)
}

/// Adds what every operation shares.
fn finished(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let refusal = ResponseBuilder::new().description("A refusal.").content("application/problem+json", problem).build();
    // An empty body is `{}`, so one whose fields may all be left out may be left out itself.
    let schemas = serde_json::json!(document.components)["schemas"].take();
    let needs_a_field = |body: &RequestBody| {
        let named = serde_json::json!(body.content)["application/json"]["schema"]["$ref"].take();
        schemas[named.as_str().and_then(|path| path.rsplit('/').next()).unwrap_or_default()].get("required").is_some()
    };
    for path in document.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.patch, &mut path.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), refusal.clone().into());
            if let Some(RefOr::T(body)) = &mut operation.request_body
                && !needs_a_field(body)
            {
                body.required = Some(Required::False);
            }
        }
    }
    document
}
