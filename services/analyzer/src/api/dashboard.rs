//! Serves the dashboard: its files, and the API's reading methods as JSON.

use std::collections::HashMap;

use axum::{
    Extension, Router,
    extract::{Path, Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use prost::Message;
use prost_reflect::{DynamicMessage, MethodDescriptor, SerializeOptions};
use serde_json::{Value, json};
use tonic::{Code, Request, Status};
use weir_control::state::CONTRACTS;
use weir_mesh::Caller;
use weir_proto::v1::{
    access_service_server::{self, AccessService},
    analyzer_service_server::{self, AnalyzerService},
};

use super::Api;

/// Each entry is a file's name and its text. The build script lists them.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/dashboard.rs"));

pub fn pages(api: Api) -> Router {
    super::sign_in::pages()
        .route("/", get(async || file("index.html")))
        .route("/{name}", get(async |Path(name): Path<String>| file(&name)))
        .route("/api/{method}", get(answer))
        .with_state(api)
}

fn file(name: &str) -> Response {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    let found = FILES.iter().find(|(known, _)| *known == name);
    found
        .map(|(_, text)| ([(CONTENT_TYPE, kind)], *text))
        .ok_or((StatusCode::NOT_FOUND, "there is no such page"))
        .into_response()
}

async fn answer(
    State(api): State<Api>,
    Path(method): Path<String>,
    Query(query): Query<HashMap<String, String>>,
    caller: Option<Extension<Caller>>,
) -> Response {
    let json = query.get("request").map_or("{}", String::as_str);
    match call(&api, caller.as_deref(), &method, json).await {
        Ok(body) => ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response(),
        Err(refusal) => refuse(&refusal),
    }
}

pub fn refuse(refusal: &Status) -> Response {
    let body = json!({"code": format!("{:?}", refusal.code()), "message": refusal.message()});
    (http_status(refusal.code()), [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// Calls an API method by name. Only methods that change nothing are offered.
async fn call(api: &Api, caller: Option<&Caller>, name: &str, json: &str) -> Result<Value, Status> {
    let unknown = || Status::not_found(format!("the dashboard has no method `{name:.63}`"));
    let services = [analyzer_service_server::SERVICE_NAME, access_service_server::SERVICE_NAME];
    let find =
        |service| CONTRACTS.get_service_by_name(service)?.methods().find(|method| method.name() == name);
    let method = &services.into_iter().find_map(find).ok_or_else(unknown)?;
    caller.iter().try_for_each(|caller| {
        caller.may_call(&format!("/{}/{name}", method.parent_service().full_name()))
    })?;
    let json = (json, caller);
    match name {
        "GetStatus" => to_json(method, api.get_status(from_json(method, json)?).await?),
        "ListNodes" => to_json(method, api.list_nodes(from_json(method, json)?).await?),
        "ListPipelines" => to_json(method, api.list_pipelines(from_json(method, json)?).await?),
        "ListDecisions" => to_json(method, api.list_decisions(from_json(method, json)?).await?),
        "GetDecision" => to_json(method, api.get_decision(from_json(method, json)?).await?),
        "ExplainPipeline" => to_json(method, api.explain_pipeline(from_json(method, json)?).await?),
        "GetRollout" => to_json(method, api.get_rollout(from_json(method, json)?).await?),
        "GetSavings" => to_json(method, api.get_savings(from_json(method, json)?).await?),
        "GetHistory" => to_json(method, api.get_history(from_json(method, json)?).await?),
        "GetIdentity" => to_json(method, api.get_identity(from_json(method, json)?).await?),
        _ => Err(unknown()),
    }
}

fn from_json<M: Message + Default>(
    method: &MethodDescriptor,
    (json, caller): (&str, Option<&Caller>),
) -> Result<Request<M>, Status> {
    let read = || {
        anyhow::Ok(
            DynamicMessage::deserialize(method.input(), serde_json::from_str::<Value>(json)?)?
                .transcode_to()?,
        )
    };
    let message =
        read().map_err(|error| Status::invalid_argument(format!("`request` cannot be read: {error}")))?;
    let mut request = Request::new(message);
    caller.map(|caller| request.extensions_mut().insert(caller.clone()));
    Ok(request)
}

fn to_json(method: &MethodDescriptor, response: tonic::Response<impl Message>) -> Result<Value, Status> {
    let write = || {
        let mut message = DynamicMessage::new(method.output());
        message.transcode_from(response.get_ref())?;
        let options = SerializeOptions::new().skip_default_fields(false);
        anyhow::Ok(message.serialize_with_options(serde_json::value::Serializer, &options)?)
    };
    write().map_err(|error| Status::internal(format!("the answer cannot be written as JSON: {error}")))
}

fn http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
