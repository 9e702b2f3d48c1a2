package weir.benchmark;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.List;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonFactory;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonGenerator;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonParser;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.JsonToken;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.StreamWriteFeature;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.core.io.NumberInput;

/** A CITY row. Jackson streams it in and out, with no tree in between. */
public final class Row {
  private static final List<String> READINGS =
      List.of("temperature", "humidity", "light", "dust", "airquality_raw");
  private static final JsonFactory JSON =
      JsonFactory.builder().enable(StreamWriteFeature.USE_FAST_DOUBLE_WRITER).build();

  public String source;
  public long timestamp;
  public double longitude;
  public double latitude;
  public double[] readings = {Double.NaN, Double.NaN, Double.NaN, Double.NaN, Double.NaN};
  public String location;
  public String type;

  public Row() {}

  /** From {@code MILLIS,{"e":[{"n":NAME,"v":TEXT},...],"bt":MILLIS}}. */
  static Row parse(String line) throws IOException {
    Row row = new Row();
    try (JsonParser parser = JSON.createParser(line.substring(line.indexOf(',') + 1))) {
      parser.nextToken();
      for (String key; (key = parser.nextFieldName()) != null; ) {
        parser.nextToken();
        if (key.equals("bt")) {
          row.timestamp = parser.getLongValue();
        }
        while (key.equals("e") && parser.nextToken() == JsonToken.START_OBJECT) {
          row.readEntry(parser);
        }
      }
    }
    return row;
  }

  private void readEntry(JsonParser parser) throws IOException {
    String name = "";
    String value = "";
    for (String key; (key = parser.nextFieldName()) != null; ) {
      parser.nextToken();
      switch (key) {
        case "n" -> name = parser.getText();
        case "v", "sv" -> value = parser.getText();
        default -> {}
      }
    }
    switch (name) {
      case "source" -> source = value;
      case "longitude" -> longitude = NumberInput.parseDouble(value, true);
      case "latitude" -> latitude = NumberInput.parseDouble(value, true);
      default -> readings[READINGS.indexOf(name)] = NumberInput.parseDouble(value, true);
    }
  }

  /** An RFC 8428 pack, on a line. */
  byte[] toSenml() throws IOException {
    ByteArrayOutputStream line = new ByteArrayOutputStream(384);
    try (JsonGenerator out = JSON.createGenerator(line)) {
      out.writeStartArray();
      out.writeStartObject();
      out.writeNumberField("bt", timestamp / 1e3);
      out.writeStringField("n", "source");
      out.writeStringField("vs", source);
      out.writeEndObject();
      writeEntry(out, "longitude", longitude);
      writeEntry(out, "latitude", latitude);
      for (int field = 0; field < readings.length; field++) {
        writeEntry(out, READINGS.get(field), readings[field]);
      }
      writeEntry(out, "location", location);
      writeEntry(out, "type", type);
      out.writeEndArray();
      out.writeRaw('\n');
    }
    return line.toByteArray();
  }

  private static void writeEntry(JsonGenerator out, String name, double value) throws IOException {
    out.writeStartObject();
    out.writeStringField("n", name);
    out.writeNumberField("v", value);
    out.writeEndObject();
  }

  private static void writeEntry(JsonGenerator out, String name, String text) throws IOException {
    if (text != null) {
      out.writeStartObject();
      out.writeStringField("n", name);
      out.writeStringField("vs", text);
      out.writeEndObject();
    }
  }
}
