-- The peer's check, at each of its two hops. It verifies a capability's Ed25519 signature once and caches the claims,
-- and on every request compares the expiry, the sandbox, the generation and the port.
local ffi = require "ffi"
local cjson = require "cjson.safe"
local base64url = require("ngx.base64").decode_base64url
local verified = require("resty.lrucache").new(100000)

ffi.cdef [[
int sodium_init(void);
int crypto_sign_verify_detached(const char *signature, const char *message, unsigned long long length, const char *key);
]]
local sodium = ffi.load("libsodium.so.23")
sodium.sodium_init()

local key = base64url("@KEY@")
local generations = {
@EACH@
    ["@ID@"] = @GENERATION@,
@END@
}

local function verify(token)
    local message, claims, signature = token:match("^([^.]+%.([^.]+))%.([^.]+)$")
    signature = signature and base64url(signature)
    if not signature or #signature ~= 64 or sodium.crypto_sign_verify_detached(signature, message, #message, key) ~= 0 then
        return nil
    end
    claims = cjson.decode(base64url(claims))
    local sandbox = claims.execution.sandbox.id
    return {
        expires = claims.exp,
        sandbox = sandbox,
        generation = claims.execution.generation,
        host = claims.purpose.port .. "-" .. sandbox .. ".hatchway.localhost",
    }
end

return function()
    local token = ngx.var.http_hatchway_token or ""
    local claims = verified:get(token)
    if not claims then
        claims = verify(token)
        if not claims then
            return ngx.exit(401)
        end
        verified:set(token, claims)
    end
    if claims.expires < ngx.time() then
        return ngx.exit(401)
    elseif claims.host ~= ngx.var.host then
        return ngx.exit(403)
    elseif claims.generation ~= generations[claims.sandbox] then
        return ngx.exit(409)
    end
end
