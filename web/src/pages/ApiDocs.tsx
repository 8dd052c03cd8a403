import { useFetched } from "../fetched";
import { Disconnected } from "../parts/Notice";

interface Schema {
  $ref?: string;
  type?: string;
  description?: string;
  default?: unknown;
  enum?: string[];
  anyOf?: Schema[];
  items?: Schema;
  prefixItems?: Schema[];
  additionalProperties?: Schema;
  properties?: Record<string, Schema>;
}

interface Operation {
  description?: string;
  parameters?: { name: string; in: string; schema: Schema }[];
  responses: Record<string, { content?: Record<string, { schema: Schema }> }>;
}

interface OpenApi {
  info: { version: string; description: string };
  paths: Record<string, Record<string, Operation>>;
  components: { schemas: Record<string, Schema> };
}

function typeOf(schema: Schema = {}): string {
  if (schema.$ref) return schema.$ref.split("/").at(-1) ?? "";
  if (schema.enum) return schema.enum.map((value) => `"${value}"`).join(" | ");
  if (schema.anyOf) return schema.anyOf.map((each) => typeOf(each)).join(" | ");
  if (schema.prefixItems) return `[${schema.prefixItems.map((each) => typeOf(each)).join(", ")}]`;
  if (schema.items) return `${typeOf(schema.items)}[]`;
  if (schema.additionalProperties) return `{name: ${typeOf(schema.additionalProperties)}}`;
  return schema.type ?? "any";
}

function Definition(props: { title: string; about?: string; fields: [string, Schema][] }) {
  return (
    <section>
      <h2>
        <code>{props.title}</code>
      </h2>
      {props.about && <p>{props.about}</p>}
      <dl>
        {props.fields.map(([name, schema]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>
              <code>{typeOf(schema)}</code> {schema.description}
            </dd>
          </div>
        ))}
      </dl>
    </section>
  );
}

export function ApiDocs() {
  const { data: api, error } = useFetched<OpenApi>("openapi.json");
  if (!api) return error ? <Disconnected /> : <p class="quiet">Loading…</p>;

  return (
    <div class="api">
      <header class="heading">
        <h1>HTTP API</h1>
        <span class="quiet">{api.info.version}</span>
        <a href="openapi.json">openapi.json</a>
      </header>
      <p>{api.info.description}</p>
      {Object.entries(api.paths).flatMap(([path, methods]) =>
        Object.entries(methods).map(([method, { description, parameters = [], responses }]) => (
          <Definition
            key={method + path}
            title={`${method.toUpperCase()} ${path}`}
            about={description}
            fields={[
              ...parameters.map((p): [string, Schema] => [`${p.name} (${p.in})`, p.schema]),
              ["returns", responses["200"]?.content?.["application/json"]?.schema ?? {}],
            ]}
          />
        )),
      )}
      {Object.entries(api.components.schemas).map(
        ([name, { description, properties }]) =>
          properties && (
            <Definition
              key={name}
              title={name}
              about={description}
              fields={Object.entries(properties)}
            />
          ),
      )}
    </div>
  );
}
