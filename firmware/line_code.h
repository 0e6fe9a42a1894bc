/* Turns the driver's bytes back into text. mirror_controller/line_code.py gives the code and its reason. */
#ifndef LINE_CODE_H
#define LINE_CODE_H

#include <stdint.h>

/* Decodes `byte` and passes the result to `protocol_receive`. Plain text passes unchanged. */
void line_code_receive(uint8_t byte);

#endif
