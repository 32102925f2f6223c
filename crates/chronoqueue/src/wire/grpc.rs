//! Serves ChronoQueue's calls over gRPC, along with gRPC's reflection and health services.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};
use futures_util::future::BoxFuture;
use http_body_util::Limited;
use millpond_core::check::quote;
use millpond_server::FREE_BYTES;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, UnaryService};
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::Builder;
use tower_service::Service as _;

use super::health::Health;
use super::rpcs::{RPCS, Rpc};
use crate::refusal::Refusal;
use crate::{Service, proto};

pub async fn answer(ours: Service, request: Request) -> Response {
    let path = request.uri().path();
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let Ok(response) = match service {
        proto::SERVICE if let Some(rpc) = RPCS.iter().find(|rpc| rpc.name == method) => {
            let mut grpc =
                Grpc::new(Raw).max_decoding_message_size(super::most_request_bytes(&ours.caller));
            return grpc.unary(Call(ours.into(), rpc), request).await.map(Body::new);
        }
        "grpc.health.v1.Health" => {
            HealthServer::new(Health(ours.caller)).call(limit_body(request)).await
        }
        "grpc.reflection.v1.ServerReflection" => {
            reflection()
                .build_v1()
                .expect("the build wrote the descriptors")
                .call(limit_body(request))
                .await
        }
        "grpc.reflection.v1alpha.ServerReflection" => {
            reflection()
                .build_v1alpha()
                .expect("the build wrote the descriptors")
                .call(limit_body(request))
                .await
        }
        _ => {
            return refuse(Refusal::new(
                Code::Unimplemented,
                format!("there is no call {}", quote(path)),
            ));
        }
    };
    response.map(Body::new)
}

pub fn refuse(refusal: Refusal) -> Response {
    Status::new(refusal.code, refusal.message).into_http()
}

fn reflection() -> Builder<'static> {
    Builder::configure()
        .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}

/// Limits a request's body to `FREE_BYTES`, the size that is exempt from the server's limit on
/// bytes in flight. The health and reflection services need this, since anybody can call them and
/// they read their requests as streams.
fn limit_body(request: Request) -> Request {
    request.map(|body| Body::new(Limited::new(body, FREE_BYTES)))
}

struct Call(Arc<Service>, &'static Rpc);

impl UnaryService<Bytes> for Call {
    type Response = Vec<u8>;
    type Future = BoxFuture<'static, Result<tonic::Response<Vec<u8>>, Status>>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let answer = (self.1.run)(self.0.clone(), request.into_inner());
        Box::pin(async {
            answer
                .await
                .map(tonic::Response::new)
                .map_err(|refusal| Status::new(refusal.code, refusal.message))
        })
    }
}

/// A codec that leaves messages as bytes, so that tonic's generic code is compiled once for all
/// calls.
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
